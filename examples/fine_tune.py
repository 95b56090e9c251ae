"""Fine-tunes a small Qwen3.5 with LoRA, patched and unpatched, and prints both losses.

Usage: python examples/fine_tune.py [BACKEND]

The model has random weights, and learns to continue a repeated pattern. For a real one, use
`AutoModelForCausalLM.from_pretrained`. It needs the extra `transformers`, and `pip install peft`.
"""

import copy
import sys
from collections.abc import Iterator
from typing import Any

from linattn.transformers import patch  # first, since it says what to install

# isort: split
import peft
import torch
import transformers

VOCABULARY = 32
STEPS = 12


def small_hybrid() -> Any:
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=2,
        num_key_value_heads=1,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        initializer_range=0.1,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def losses(model: Any, ids: torch.Tensor) -> Iterator[float]:
    """Trains the model on a batch, and yields the loss of each step."""
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=3e-3)
    model.train()
    for _ in range(STEPS):
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main(backend: str = "auto") -> None:
    torch.manual_seed(0)
    ids = torch.randint(VOCABULARY, (4, 8)).repeat(1, 6)
    base = small_hybrid()
    base.activation_checkpointing_enable()
    unpatched = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    patched = patch(copy.deepcopy(unpatched), backend)

    print("step  patched  unpatched")
    for step, (ours, theirs) in enumerate(zip(losses(patched, ids), losses(unpatched, ids), strict=True), 1):
        print(f"{step:4} {ours:8.4f} {theirs:10.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
