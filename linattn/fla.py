"""flash-linear-attention's gated delta rule and KDA functions, for inference, on linattn's devices."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

from linattn.api.arrays import to_host, to_tensor
from linattn.api.run import run
from linattn.errors import InputError
from linattn.operators.delta.stage_ops import MAX_HEAD
from linattn.runtime.selection import Backend

try:
    import torch
except ImportError as missing:
    raise ImportError("linattn.fla needs PyTorch: `pip install torch`") from missing

__all__ = ["chunk_gated_delta_rule", "chunk_kda", "fused_recurrent_gated_delta_rule", "fused_recurrent_kda"]

Tensor = torch.Tensor

_SHAPES = {
    "q": "B,T,H,K",
    "k": "B,T,H,K",
    "v": "B,T,HV,V",
    "g": "B,T,HV",
    "gk": "B,T,HV,K",
    "gv": "B,T,HV,V",
    "beta": "B,T,HV",
    "A_log": "HV",
    "dt_bias": "HV",
    "initial_state": "N,HV,K,V",
}
_KDA_SHAPES = _SHAPES | {"g": "B,T,HV,K", "dt_bias": "HV*K"}


def _checked(given: dict[str, Any], shapes: dict[str, str], sequences: int | None) -> dict[str, Tensor]:
    """The tensors that are present, on the CPU."""
    tensors, sizes = {}, {} if sequences is None else {"N": sequences}
    for name, x in given.items():
        if x is None and name not in ("q", "k", "v"):
            continue
        if not isinstance(x, Tensor):
            raise InputError(f"{name} is a {type(x).__name__}; expected a tensor")
        if not x.is_floating_point() or x.is_meta:
            raise InputError(f"{name} is {x.dtype} on {x.device}; expected floating-point data")
        if x.requires_grad and torch.is_grad_enabled():
            raise InputError(f"{name} needs gradients, which linattn does not compute: use torch.no_grad()")
        axes = shapes[name].split(",")
        if x.ndim != len(axes) or any(sizes.get(a, n) != n for a, n in zip(axes, x.shape, strict=True)):
            expected = ", ".join(f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in axes)
            raise InputError(f"{name} has shape {list(x.shape)}; expected [{expected}]")
        sizes |= zip(axes, x.shape, strict=True)
        sizes.setdefault("N", sizes["B"])
        if name == "v":
            sizes["HV*K"] = sizes["HV"] * sizes["K"]
        tensors[name] = x.detach().cpu()
    if not sizes["H"] or sizes["HV"] % sizes["H"]:
        raise InputError(f"v has HV={sizes['HV']} heads; expected a multiple of H={sizes['H']}")
    return tensors


def _integers(name: str, values: Any, axes: int = 1) -> list[Any]:
    array = to_host(name, values.cpu() if isinstance(values, Tensor) else values)
    if array.dtype.kind not in "iu" or array.ndim != axes:
        raise InputError(f"{name} is {array.dtype} {list(array.shape)}; expected {axes}-dimensional integers")
    return array.tolist()


def _activated(g: Tensor, x: dict[str, Tensor], lower_bound: float | None) -> Tensor:
    """The log decays of raw gates [B,T,HV,1 or K]."""
    if "dt_bias" in x:
        g = g + x["dt_bias"].float().reshape(g.shape[2:])
    rates = x["A_log"].float().exp()[:, None] if "A_log" in x else 1
    if lower_bound is None:
        return -rates * torch.nn.functional.softplus(g)
    return lower_bound * torch.sigmoid(rates * g)


def _log_decay(x: dict[str, Tensor], activate: bool, lower_bound: float | None) -> Tensor | None:
    """[B,T,HV,1 or V,1 or K]: the decay of each column and row of the state."""
    is_kda = "g" in x and x["g"].ndim == 4
    for name in ("g", "A_log") if activate and not is_kda else ():
        if name not in x:
            raise InputError(f"use_gate_in_kernel=True needs {name}")
    for name in () if activate else ("A_log", "dt_bias"):
        if name in x:
            raise InputError(f"{name} is given without use_gate_in_kernel=True, so it would have no effect")
    parts = []
    if "g" in x:
        g = x["g"].float() if is_kda else x["g"].float()[..., None]
        parts.append((_activated(g, x, lower_bound) if activate else g)[..., None, :])
    if "gk" in x:
        parts.append(x["gk"].float()[..., None, :])
    if "gv" in x:
        parts.append(x["gv"].float()[..., None])
    return sum(parts[1:], parts[0]) if parts else None


def _strength(x: dict[str, Tensor], activate: bool, doubled: bool) -> Tensor:
    """[B,T,HV,1 or V]: how strongly each column of the state is written."""
    if doubled and not activate:
        raise InputError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True")
    beta = (
        x["beta"].float() if "beta" in x else torch.ones(x["v"].shape[:3], dtype=torch.float32, device="cpu")
    )
    if activate:
        beta = beta.sigmoid() * (2 if doubled else 1)
    return beta if beta.ndim == 4 else beta[..., None]


@dataclass(frozen=True)
class _Rule:
    """A call in linattn's terms. Its states are [N,HV,K,V].

    A state's columns are independent. Where they have gates of their own, or are too many for one
    head, each value head therefore runs as `parts` narrower ones.
    """

    inputs: dict[str, Tensor]  # those that have a token axis
    parts: int
    offsets: list[int] | None
    params: dict[str, Any]

    @classmethod
    def of(cls, x: dict[str, Tensor], g: Tensor | None, beta: Tensor, offsets: Any, **params: Any) -> _Rule:
        batch, tokens, heads, width = x["v"].shape
        parts = next((n for n in range(1, width) if width % n == 0 and width <= n * MAX_HEAD), max(width, 1))
        parts = max(parts, beta.shape[3], 1 if g is None else g.shape[3])
        lead = (batch, tokens, heads, parts)
        inputs = {
            "q": x["q"] if x["q"].dtype == x["v"].dtype else x["q"].float(),  # the result takes its type
            "k": x["k"],
            "v": x["v"].reshape(batch, tokens, heads * parts, width // parts),
            "beta": beta.expand(lead).flatten(2),
        }
        if g is not None:
            inputs["g"] = g.expand(*lead, -1).flatten(2, 3).squeeze(3)
        return cls(inputs, parts, offsets, params)

    def __call__(self, state: Tensor | None) -> tuple[Tensor, Tensor]:
        if state is not None:
            state = state.unflatten(3, (self.parts, -1)).transpose(2, 3).flatten(1, 2)
        given = {**self.inputs, "initial_state": state, "cu_seqlens": self.offsets}
        result = run("gated_delta_rule", given, **self.params)
        out = to_tensor(result["out"]).unflatten(2, (-1, self.parts)).flatten(3)
        state = to_tensor(result["final_state"]).unflatten(1, (-1, self.parts))
        return out, state.transpose(2, 3).flatten(3).contiguous()

    def entering(self, initial: Tensor, size: int) -> Tensor:
        """[B,chunks,HV,K,V]: the state before each run of `size` tokens of each sequence."""
        states = []
        for row, (start, end) in enumerate(
            itertools.pairwise(self.offsets or (0, self.inputs["q"].shape[1]))
        ):
            state = initial if self.offsets is None else initial[row : row + 1]
            for first in range(start, end, size):
                if first > start:
                    chunk = {name: x[:, first - size : first] for name, x in self.inputs.items()}
                    _, state = replace(self, inputs=chunk, offsets=None)(state)
                states.append(state)
        if not states:
            return initial.new_empty(len(self.inputs["q"]), 0, *initial.shape[1:])
        return torch.stack(states, 1)


def _v_first(state_v_first: bool, others: dict[str, Any]) -> bool:
    """Takes the option's older name from the other keywords, and refuses what is left of them."""
    if "transpose_state_layout" in others:
        if state_v_first:
            raise InputError("transpose_state_layout is given with state_v_first, which is its newer name")
        state_v_first = others.pop("transpose_state_layout")
    for name in others:
        raise InputError(f"{name} is not an argument that linattn.fla supports")
    return state_v_first


def _check_chunking(
    chunk_size: int, cp_context: Any, disable_recompute: bool, use_graph: bool, max_num_seqs: Any
) -> None:
    for name, is_given, purpose in (
        ("cp_context", cp_context is not None, "context parallelism"),
        ("disable_recompute", disable_recompute, "training"),
        ("use_graph", use_graph, "graph capture"),
        ("max_num_seqs", max_num_seqs is not None, "graph capture"),
    ):
        if is_given:
            raise InputError(f"{name} is for {purpose}, which linattn.fla does not support")
    if type(chunk_size) is not int or chunk_size not in (16, 32, 64):
        raise InputError(f"chunk_size is {chunk_size!r}; expected 16, 32 or 64")


def _offsets(cu_seqlens: Any, on_cpu: Any = None) -> list[int] | None:
    offsets = None if cu_seqlens is None else _integers("cu_seqlens", cu_seqlens)
    if on_cpu is not None and _integers("cu_seqlens_cpu", on_cpu) != offsets:
        raise InputError("cu_seqlens_cpu differs from cu_seqlens; expected the same offsets")
    return offsets


def _with_beta(shapes: dict[str, str], beta: Any) -> dict[str, str]:
    """The recurrent functions also take a `beta` for each column."""
    return shapes | {"beta": "B,T,HV,V"} if getattr(beta, "ndim", 0) == 4 else shapes


def _kda_gates(g: Any, beta: Any, A_log: Any, dt_bias: Any) -> dict[str, Any]:
    """Models keep `A_log` and `dt_bias` in several shapes, and the real kernels read them as flat."""
    for name, x in (("g", g), ("beta", beta)):
        if x is None:
            raise InputError(f"{name} is None; expected a tensor")
    A_log, dt_bias = (x.flatten() if isinstance(x, Tensor) else x for x in (A_log, dt_bias))
    return {"g": g, "beta": beta, "A_log": A_log, "dt_bias": dt_bias}


def _lower_bound(bound: Any, has_use: bool) -> float | None:
    if bound is None:
        return None
    if not isinstance(bound, int | float) or not -math.inf < bound < 0:
        raise InputError(f"lower_bound is {bound!r}; expected a finite number below 0")
    if not has_use:
        raise InputError("lower_bound is given without use_gate_in_kernel=True, so it would have no effect")
    return bound


def _apply(
    given: dict[str, Any],
    shapes: dict[str, str],
    like: Tensor,
    offsets: list[int] | None,
    *,
    final: bool,
    v_first: bool,
    gate: bool,
    sigmoid: bool,
    doubled: bool,
    lower_bound: float | None = None,
    every: int | None = None,
    **params: Any,
) -> tuple[Any, ...]:
    """The output, in the type of `like`; the final state or None; and with `every`, the states between."""

    def turned(state: Tensor) -> Tensor:
        return state.transpose(-1, -2).contiguous() if v_first else state

    if v_first:
        shapes = shapes | {"initial_state": "N,HV,V,K"}
    x = _checked(given, shapes, None if offsets is None else len(offsets) - 1)
    rule = _Rule.of(x, _log_decay(x, gate, lower_bound), _strength(x, sigmoid, doubled), offsets, **params)
    initial = turned(x["initial_state"]) if "initial_state" in x else None
    out, state = rule(initial)
    results = (out.to(like.device, like.dtype), turned(state).to(like.device) if final else None)
    if every is None:
        return results
    states = rule.entering(torch.zeros_like(state) if initial is None else initial.float(), every)
    return *results, turned(states).to(like.device, x["k"].dtype)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    backend: Backend = "auto",
    **others: Any,
) -> tuple[Any, ...]:
    """Returns the output [B,T,HV,V] in the type of `q`, and the float32 final state or None.

    With `return_intermediate_states` a third result holds the state before every `chunk_size` tokens
    of each sequence. Arguments for training, context parallelism and graph capture are refused.
    """
    _check_chunking(chunk_size, cp_context, disable_recompute, use_graph, max_num_seqs)
    offsets = _offsets(cu_seqlens, cu_seqlens_cpu)
    if chunk_indices is not None:
        counts = (-((start - end) // chunk_size) for start, end in itertools.pairwise(offsets or ()))
        chunks = [[row, chunk] for row, count in enumerate(counts) for chunk in range(count)]
        if _integers("chunk_indices", chunk_indices, axes=2) != chunks:
            raise InputError("chunk_indices differs from the (sequence, chunk) pairs that cu_seqlens gives")
    given = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    return _apply(
        given | {"A_log": A_log, "dt_bias": dt_bias, "initial_state": initial_state},
        _SHAPES,
        q,
        offsets,
        final=output_final_state,
        v_first=_v_first(state_v_first, others),
        gate=use_gate_in_kernel,
        sigmoid=use_beta_sigmoid_in_kernel,
        doubled=allow_neg_eigval,
        every=chunk_size if return_intermediate_states else None,
        backend=backend,
        scale=scale,
        use_qk_l2norm=bool(use_qk_l2norm_in_kernel),
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    backend: Backend = "auto",
    **others: Any,
) -> tuple[Any, ...]:
    """Returns the output [B,T,HV,V] in the type of `v`, and the float32 final state or None.

    `g`, `gk` and `gv` are log decays of a whole state, of its rows and of its columns, and add up.
    `beta` is one number for each head or for each column; None stands for ones.
    """
    given = {"q": q, "k": k, "v": v, "g": g, "gk": gk, "gv": gv, "beta": beta}
    return _apply(
        given | {"A_log": A_log, "dt_bias": dt_bias, "initial_state": initial_state},
        _with_beta(_SHAPES, beta),
        v,
        _offsets(cu_seqlens),
        final=output_final_state,
        v_first=_v_first(state_v_first, others),
        gate=use_gate_in_kernel,
        sigmoid=use_beta_sigmoid_in_kernel,
        doubled=allow_neg_eigval,
        backend=backend,
        scale=scale,
        use_qk_l2norm=bool(use_qk_l2norm_in_kernel),
    )


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: None = None,
    use_graph: bool = False,
    max_num_seqs: None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    backend: Backend = "auto",
    **others: Any,
) -> tuple[Any, ...]:
    """As `chunk_gated_delta_rule`, with a log decay `g` [B,T,HV,K] for each row of the state.

    With `use_gate_in_kernel` the log decay is -exp(A_log) softplus(g + dt_bias), or with a `lower_bound`,
    lower_bound sigmoid(exp(A_log) (g + dt_bias)). `safe_gate` changes nothing, since all gates are safe here.
    """
    _check_chunking(chunk_size, cp_context, disable_recompute, use_graph, max_num_seqs)
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise InputError("safe_gate=True with use_gate_in_kernel=True needs lower_bound")
    return _apply(
        {"q": q, "k": k, "v": v, **_kda_gates(g, beta, A_log, dt_bias), "initial_state": initial_state},
        _KDA_SHAPES,
        q,
        _offsets(cu_seqlens, cu_seqlens_cpu),
        final=output_final_state,
        v_first=_v_first(state_v_first, others),
        gate=use_gate_in_kernel,
        sigmoid=use_beta_sigmoid_in_kernel,
        doubled=allow_neg_eigval,
        lower_bound=_lower_bound(lower_bound, use_gate_in_kernel or safe_gate),
        every=chunk_size if return_intermediate_states else None,
        backend=backend,
        scale=scale,
        use_qk_l2norm=bool(use_qk_l2norm_in_kernel),
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    backend: Backend = "auto",
    **others: Any,
) -> tuple[Any, ...]:
    """As `chunk_kda`, but the output has the type of `v`, and `beta` may be [B,T,HV,V]."""
    return _apply(
        {"q": q, "k": k, "v": v, **_kda_gates(g, beta, A_log, dt_bias), "initial_state": initial_state},
        _with_beta(_KDA_SHAPES, beta),
        v,
        _offsets(cu_seqlens),
        final=output_final_state,
        v_first=_v_first(state_v_first, others),
        gate=use_gate_in_kernel,
        sigmoid=use_beta_sigmoid_in_kernel,
        doubled=allow_neg_eigval,
        lower_bound=_lower_bound(lower_bound, use_gate_in_kernel),
        backend=backend,
        scale=scale,
        use_qk_l2norm=bool(use_qk_l2norm_in_kernel),
    )
