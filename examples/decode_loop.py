"""A decode loop on device arrays: one step of two layers is recorded, then replayed for each token.

Usage: python examples/decode_loop.py [BACKEND]
"""

import sys
from typing import Any

import numpy as np

import linattn

PROMPT, STEPS = 48, 16
HEADS, WIDTH = 2, 16
CHANNELS = 3 * HEADS * WIDTH

device = linattn.device(sys.argv[1] if len(sys.argv) > 1 else "auto")
rng = np.random.default_rng(0)
conv_weight = linattn.asarray(rng.normal(size=(CHANNELS, 4)), device)

# A model's projections would make these from each token.
activations = {
    "qkv": rng.normal(size=(1, PROMPT + STEPS, CHANNELS)),
    "g": -rng.uniform(0, 0.1, (1, PROMPT + STEPS, HEADS)),
    "beta": rng.uniform(0, 1, (1, PROMPT + STEPS, HEADS)),
}


def upload(start: int, end: int) -> dict[str, linattn.Array]:
    return {name: linattn.asarray(values[:, start:end], device) for name, values in activations.items()}


def new_state() -> linattn.ModelState:
    return linattn.ModelState({"delta": linattn.RecurrentState(), "attention": linattn.KVCache()})


def forward(state: linattn.ModelState, inputs: dict[str, Any]) -> linattn.Array:
    """Queues both layers and returns at once. What passes between them stays on the device."""
    inputs = inputs | {"conv_weight": conv_weight}
    mixed = linattn.run(
        "linear_attention", inputs, device, state=state["delta"], num_k_heads=HEADS, head_k_dim=WIDTH
    )
    qkv = dict.fromkeys("qkv", mixed["out"])
    return linattn.run("attention", qkv, device, state=state["attention"], causal=True)["out"]


state = new_state()
forward(state, upload(0, PROMPT))

token = upload(PROMPT, PROMPT + 1)
with linattn.record() as step:
    out = forward(state, token)
outputs = [out.numpy()]

for position in range(PROMPT + 1, PROMPT + STEPS):
    for name, array in token.items():
        array.write(activations[name][:, position : position + 1])
    step.replay()  # reads `token`, advances `state` and overwrites `out`, in one submission
    outputs.append(out.numpy())

at_once = forward(new_state(), upload(0, PROMPT + STEPS)).numpy()[:, PROMPT:]
error = np.linalg.norm(np.concatenate(outputs, axis=1) - at_once) / np.linalg.norm(at_once)
print(f"{device.name}: decoded {STEPS} tokens, to lengths {state.lengths}")
print(f"Difference from one long prefill: {error:.0e}")
