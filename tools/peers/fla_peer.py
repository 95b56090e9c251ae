"""flash-linear-attention: its convolution, then its chunked or its recurrent delta rule."""

from __future__ import annotations

import functools
from typing import Any

import fla
import torch
from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from torch import Tensor

from linattn.bench.workloads import DeltaLayer, Workload
from peers import cuda
from peers.contender import Entry
from peers.torch_common import Call, Maker, split_heads, tensors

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


def _started(w: DeltaLayer) -> tuple[Tensor, Maker]:
    x = tensors(w.inputs(), cuda.DEVICE)
    if w.past:
        x["window"] = x["qkv"].new_zeros(w.batch, w.channels, w.width)
        x["state"] = x["g"].new_zeros(w.batch, w.v_heads, w.head, w.head)
        past = tensors(w.past_inputs(), cuda.DEVICE)
        for token in range(w.past):
            step = {name: past[name][:, token : token + 1].contiguous() for name in ("qkv", "g", "beta")}
            _, x["state"] = _layer(w, x | step, exact=True)

    def make() -> Call:
        own = {name: tensor.clone() for name, tensor in x.items()}

        def call() -> Tensor:
            out, own["final_state"] = _layer(w, own, exact=False)  # kept, so no other call reuses it
            return out

        return call

    return _layer(w, x, exact=True)[0], make


def enter(contender: str, workload: Workload) -> Entry:
    assert isinstance(workload, DeltaLayer)
    return cuda.CudaEntry(workload, {"convolution + rule": functools.partial(_started, workload)})


def describe(contender: str) -> dict[str, object]:
    return {"name": "flash-linear-attention", "version": fla.__version__}


def warm(contender: str, workloads: list[Workload]) -> None:
    """Lets the library tune itself. It keeps its first choice for all lengths, so the largest go first."""
    torch.set_grad_enabled(False)
    for workload in sorted(workloads, key=lambda each: -each.nbytes):
        assert isinstance(workload, DeltaLayer)
        _started(workload)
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
