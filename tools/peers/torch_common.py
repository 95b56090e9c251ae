"""Tensors and attention calls for the peers that PyTorch runs, on the CPU or a GPU."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from linattn.bench.workloads import Attention, DeltaLayer, Inputs

Call = Callable[[], Tensor]
# Returns a call that has its own copy of the inputs and the state.
Maker = Callable[[], Call]


def tensors(inputs: Inputs, device: str) -> dict[str, Tensor]:
    return {name: torch.from_numpy(x).to(device) for name, x in inputs.items()}


def split_heads(w: DeltaLayer, mixed: Tensor) -> list[Tensor]:
    """q, k and v [B,T,H,K] as views of the convolution's result [B,T,D]."""
    widths = [w.k_heads * w.head, w.k_heads * w.head, w.v_heads * w.head]
    return [part.unflatten(-1, (-1, w.head)) for part in mixed.split(widths, -1)]


def trained(rule: Callable[..., tuple[Tensor, Tensor]], x: dict[str, Tensor]) -> list[Tensor]:
    """The gradients of k, q, v, g and beta, after a forward pass of the rule."""
    leaves = {name: x[name].detach().requires_grad_() for name in ("k", "q", "v", "g", "beta")}
    k, q, v, g, beta = leaves.values()
    with torch.enable_grad():
        out, _ = rule(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True)
        return list(torch.autograd.grad(out, list(leaves.values()), x["d_out"]))


def attention_ways(w: Attention) -> tuple[str, ...]:
    """How query heads share a KV head: as the kernel's own groups, folded into rows, or by copies."""
    return ("grouped", "folded") if w.past else ("grouped", "repeated")


def attention(w: Attention, way: str, device: str) -> Maker:
    """Attention to keys that are already in place, heads first: the peer pays for no append or copy."""
    assert w.tokens == 1 or not w.past
    x = tensors(w.inputs(), device)
    if w.past:
        past = tensors(w.past_inputs(), device)
        x |= {name: torch.cat([past[name], x[name]], 1) for name in "kv"}
    q, k, v = (x[name].transpose(1, 2).contiguous() for name in "qkv")
    if way == "repeated":
        k, v = (part.repeat_interleave(w.q_heads // w.kv_heads, 1) for part in (k, v))
    elif way == "folded":
        q = q.reshape(w.batch, w.kv_heads, -1, w.head)

    def make() -> Call:
        own = q.clone(), k.clone(), v.clone()

        def call() -> Tensor:
            out = scaled_dot_product_attention(*own, is_causal=not w.past, enable_gqa=way == "grouped")
            return out if way == "folded" else out.transpose(1, 2)

        return call

    return make
