"""flash-linear-attention: its delta layer, its KDA, and its form of Mamba-2."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import fla
import torch
from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.ops.kda import chunk_kda
from fla.ops.simple_gla import chunk_simple_gla
from torch import Tensor

from linattn.bench.workloads import DeltaLayer, DeltaRule, DeltaTraining, Mamba2, Workload
from peers import cuda
from peers.contender import Entry
from peers.torch_common import Call, Maker, split_heads, tensors, trained

Tensors = dict[str, Tensor]


def _layer(w: DeltaLayer, x: Tensors, exact: bool) -> tuple[Tensor, Tensor]:
    """The output and the final state. `x` holds `window` and `state` too if the layer continues them.

    The rule takes contiguous q, k and v, and copies slices. A model can avoid those copies, so unless
    `exact`, the rule reads three runs of the convolution's result instead: the same work, uncopied.
    """
    if w.past:
        mixed, _ = causal_conv1d_update(x["qkv"], x["window"], weight=x["conv_weight"], activation="silu")
    else:
        mixed, _ = causal_conv1d(x["qkv"], x["conv_weight"], activation="silu")
    if exact:
        q, k, v = split_heads(w, mixed)
    else:
        sizes = [w.batch * w.tokens * heads * w.head for heads in (w.k_heads, w.k_heads, w.v_heads)]
        q, k, v = (part.view(w.batch, w.tokens, -1, w.head) for part in mixed.view(-1).split(sizes))
    # In float32 the chunked kernels round to TF32; only the recurrent one is true float32.
    chunked = not w.past and w.dtype.itemsize == 2
    rule = chunk_gated_delta_rule if chunked else fused_recurrent_gated_delta_rule
    return rule(
        q,
        k,
        v,
        g=x["g"],
        beta=x["beta"],
        initial_state=x.get("state"),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )


def _maker(x: Tensors, layer: Callable[[Tensors], tuple[Tensor, Tensor]]) -> Maker:
    def make() -> Call:
        own = {name: tensor.clone() for name, tensor in x.items()}

        def call() -> Tensor:
            out, own["final_state"] = layer(own)  # kept, so no other call reuses it
            return out

        return call

    return make


def _delta(w: DeltaLayer) -> tuple[Tensor, Maker]:
    x = tensors(w.inputs(), cuda.DEVICE)
    if w.past:
        x["window"] = x["qkv"].new_zeros(w.batch, w.channels, w.width)
        x["state"] = x["g"].new_zeros(w.batch, w.v_heads, w.head, w.head)
        past = tensors(w.past_inputs(), cuda.DEVICE)
        for token in range(w.past):
            step = {name: past[name][:, token : token + 1].contiguous() for name in ("qkv", "g", "beta")}
            _, x["state"] = _layer(w, x | step, exact=True)
    return _layer(w, x, exact=True)[0], _maker(x, functools.partial(_layer, w, exact=False))


def _kda(w: DeltaRule) -> tuple[Tensor, Maker]:
    def rule(x: Tensors) -> tuple[Tensor, Tensor]:
        return chunk_kda(
            **{name: x[name] for name in given}, output_final_state=True, use_qk_l2norm_in_kernel=True
        )

    given = tensors(w.inputs(), cuda.DEVICE)
    return rule(given)[0], _maker(given, rule)


def _training(w: DeltaTraining) -> tuple[Tensor, Maker]:
    def passes(x: Tensors) -> tuple[Tensor, Tensor]:
        d_k, d_q, *_ = trained(chunk_gated_delta_rule, x)
        return d_k, d_q

    given = tensors(w.inputs(), cuda.DEVICE)
    return passes(given)[0], _maker(given, passes)


def _mamba(w: Mamba2) -> tuple[Tensor, Maker]:
    """The rule wants q and k for every head, and v times dt. Those steps and the skip term are not timed."""

    def convolved(x: Tensors) -> Tensor:
        return causal_conv1d(x["qkv"], x["conv_weight"], activation="silu")[0]

    def layer(x: Tensors) -> tuple[Tensor, Tensor]:
        x["mixed"] = convolved(x)
        return chunk_simple_gla(x["q"], x["k"], x["v"], x["g"], scale=1.0, output_final_state=True)

    x = tensors(w.inputs(), cuda.DEVICE)
    q, k, v = convolved(x).split([w.state, w.state, w.v_heads * w.head], -1)
    v = v.unflatten(-1, (w.v_heads, w.head))
    x |= {name: part[:, :, None].repeat(1, 1, w.v_heads, 1) for name, part in (("q", q), ("k", k))}
    x["v"] = (v * x["dt"][..., None]).to(v.dtype)
    return layer(dict(x))[0] + x["skip"][:, None] * v, _maker(x, layer)


_WAYS: dict[type, tuple[str, Callable[[Any], tuple[Tensor, Maker]]]] = {
    DeltaLayer: ("convolution + rule", _delta),
    DeltaRule: ("chunk_kda", _kda),
    DeltaTraining: ("chunk_gated_delta_rule", _training),
    Mamba2: ("convolution + chunk_simple_gla", _mamba),
}


def enter(contender: str, workload: Workload) -> Entry:
    way, start = _WAYS[type(workload)]
    return cuda.CudaEntry(workload, {way: functools.partial(start, workload)})


def describe(contender: str) -> dict[str, object]:
    return {"name": "flash-linear-attention", "version": fla.__version__}


def warm(contender: str, workloads: list[Workload]) -> None:
    """Lets the library tune itself. It keeps its first choice for all lengths, so the largest go first."""
    torch.set_grad_enabled(False)
    for workload in sorted(workloads, key=lambda each: -each.nbytes):
        with contextlib.suppress(RuntimeError):  # it recurs in that row, and the others are still tuned
            _WAYS[type(workload)][1](workload)
    torch.cuda.synchronize()


def precompile(contender: str, workloads: list[Workload], share: int, shares: int) -> None:
    """Fills Triton's disk cache with one share of the configurations that tuning will try.

    Tuning spends most of its time compiling, one kernel after another. Several processes do that
    part side by side and throw their timings away; `warm` then tunes with the device to itself.
    """
    from triton.runtime.autotuner import Autotuner

    everything = Autotuner.prune_configs

    def some(tuner: Any, *args: Any, **kwargs: Any) -> list[Any]:
        tuner.cache_results = False
        configs = list(everything(tuner, *args, **kwargs))
        return configs[share::shares] or [configs[share % len(configs)]]

    Autotuner.prune_configs = some
    warm(contender, workloads)
