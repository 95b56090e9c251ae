"""PyTorch on the CPU."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from linattn.bench.workloads import Attention, DeltaLayer, DeltaTraining, Workload
from peers.contender import Entry, HostEntry, cores
from peers.torch_common import attention, attention_ways, split_heads, tensors, trained


def _delta_prefill(w: DeltaLayer) -> Callable[[], Tensor]:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    x = tensors(w.inputs(), "cpu")
    weight = x["conv_weight"][:, None]

    def call() -> Tensor:
        mixed = functional.conv1d(x["qkv"].mT, weight, padding=w.width - 1, groups=w.channels)
        q, k, v = split_heads(w, functional.silu(mixed[..., : w.tokens]).mT)
        return torch_chunk_gated_delta_rule(
            q, k, v, x["g"], x["beta"], output_final_state=True, use_qk_l2norm_in_kernel=True
        )[0]

    return call


def _delta_training(w: DeltaTraining) -> Callable[[], Tensor]:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    x = tensors(w.inputs(), "cpu")
    return lambda: trained(torch_chunk_gated_delta_rule, x)[0]


def _delta_decode(w: DeltaLayer) -> Callable[[], Tensor]:
    """The recurrence in place, with both products from one pass: faster than that of transformers."""
    x = tensors(w.inputs(), "cpu")
    taps = x["conv_weight"].T.contiguous()
    window = torch.zeros(w.batch, w.width, w.channels)
    state = torch.zeros(w.batch * w.v_heads, w.head, w.head)

    def step(qkv: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        nonlocal window
        window = torch.cat([window[:, 1:], qkv], 1)
        q, k, v = split_heads(w, functional.silu((window * taps).sum(1, keepdim=True)))
        qk = functional.normalize(torch.stack([q, k], 3), dim=-1)
        qk = qk.repeat_interleave(w.v_heads // w.k_heads, 2).view(-1, 2, w.head)
        read = qk @ state.mul_(g.exp().view(-1, 1, 1))
        delta = (v.reshape(-1, 1, w.head) - read[:, 1:]) * beta.reshape(-1, 1, 1)
        state.addcmul_(qk[:, 1:].mT, delta)
        return (read[:, :1] + qk[:, :1] @ qk[:, 1:].mT * delta) * w.head**-0.5

    past = tensors(w.past_inputs(), "cpu")
    for token in range(w.past):
        step(*(past[name][:, token : token + 1] for name in ("qkv", "g", "beta")))
    return lambda: step(x["qkv"], x["g"], x["beta"])


def enter(contender: str, workload: Workload) -> Entry:
    torch.set_grad_enabled(False)
    torch.set_num_threads(cores())
    if isinstance(workload, Attention):
        ways = attention_ways(workload)
        return HostEntry({way: lambda way=way: attention(workload, way, "cpu")() for way in ways})  # type: ignore[misc]
    if isinstance(workload, DeltaTraining):
        return HostEntry({"transformers": lambda: _delta_training(workload)})
    assert isinstance(workload, DeltaLayer)
    if workload.past:
        return HostEntry({"in place": lambda: _delta_decode(workload)})
    return HostEntry({"transformers": lambda: _delta_prefill(workload)})


def describe(contender: str) -> dict[str, object]:
    return {"name": "PyTorch", "version": str(torch.__version__)}
