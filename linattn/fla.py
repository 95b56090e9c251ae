"""flash-linear-attention's gated delta rule and KDA functions, with their gradients, on linattn's devices.

In the shapes, B is the batch, T the tokens, H the heads of q and k, and HV those of v, a multiple of H.
K, at most 256, and V are their widths. N is the number of sequences: B, unless they are packed.
Importing this module raises `ImportError` without PyTorch.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

from linattn.api.arrays import to_host
from linattn.errors import InputError, MissingExtraError
from linattn.integers import ceil_div
from linattn.operators.delta.stage_ops import MAX_HEAD
from linattn.runtime.selection import Backend

try:
    import torch
except ImportError as missing:
    raise MissingExtraError(
        "linattn.fla needs PyTorch: `pip install torch`, or install linattn with its extra `transformers`"
    ) from missing

from linattn.autograd import differentiable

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

_GATES = ("g", "gk", "gv", "A_log", "dt_bias")


def _checked(given: dict[str, Any], shapes: dict[str, str], sequences: int | None) -> dict[str, Tensor]:
    """The tensors that are present, on the CPU."""
    tensors, sizes = {}, {} if sequences is None else {"N": sequences}
    for name in shapes:
        x = given.get(name)
        if x is None and name not in ("q", "k", "v"):
            continue
        if not isinstance(x, Tensor):
            raise InputError(f"{name} is a {type(x).__name__}; expected a tensor")
        if not x.is_floating_point() or x.is_meta:
            raise InputError(f"{name} is {x.dtype} on {x.device}; expected floating-point data")
        if x.dtype == torch.float64 and name not in _GATES and (x.float().isinf() & x.isfinite()).any():
            raise InputError(f"{name} has values beyond the range of float32, in which linattn computes")
        axes = shapes[name].split(",")
        if x.ndim != len(axes) or any(sizes.get(a, n) != n for a, n in zip(axes, x.shape, strict=True)):
            expected = ", ".join(f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in axes)
            raise InputError(f"{name} has shape {list(x.shape)}; expected [{expected}]")
        sizes |= zip(axes, x.shape, strict=True)
        sizes.setdefault("N", sizes["B"])
        if name == "v":
            sizes["HV*K"] = sizes["HV"] * sizes["K"]
        tensors[name] = x.cpu()
    if not sizes["H"] or sizes["HV"] % sizes["H"]:
        raise InputError(f"v has HV={sizes['HV']} heads; expected a multiple of H={sizes['H']}")
    return tensors


def _integers(name: str, values: Any, axes: int = 1) -> list[Any]:
    array = to_host(name, values.cpu() if isinstance(values, Tensor) else values)
    if array.dtype.kind not in "iu" or array.ndim != axes:
        raise InputError(f"{name} is {array.dtype} {list(array.shape)}; expected {axes}-dimensional integers")
    return array.tolist()


def _activated(g: Tensor, x: dict[str, Tensor], lower_bound: float | None) -> Tensor:
    """The log decays of raw gates [B,T,HV,1 or K].

    With an extreme rate or bound, one factor may overflow or vanish where the product does not. Only then
    are they taken in float64, which is several times slower.
    """
    log_rates = x["A_log"][:, None] if "A_log" in x else g.new_zeros(())
    is_extreme = bool((log_rates.abs() > 30).any()) or (lower_bound or 0) < -1e13
    dtype = torch.float64 if is_extreme else torch.float32
    g, log_rates = g.to(dtype), log_rates.to(dtype)
    if "dt_bias" in x:
        g = g + x["dt_bias"].to(dtype).reshape(g.shape[2:])
    if lower_bound is not None:  # a larger rate would saturate the same gates, and make NaN of a zero
        return (lower_bound * torch.sigmoid(log_rates.clamp(max=700).exp() * g)).float()
    softplus = torch.nn.functional.softplus
    if is_extreme:  # the clamps change no result, and keep infinities out of the gradients
        logarithm = log_rates + g.where(g < -40, softplus(g.clamp(min=-40)).log())
        return -logarithm.clamp(max=700).exp().float()
    return -log_rates.exp() * softplus(g)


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
        g = x["g"] if is_kda else x["g"][..., None]
        parts.append((_activated(g, x, lower_bound) if activate else g.float())[..., None, :])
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
        given = {**self.inputs, "initial_state": state}
        out, state = differentiable("gated_delta_rule", given, self.offsets, **self.params)
        out, state = out.unflatten(2, (-1, self.parts)).flatten(3), state.unflatten(1, (-1, self.parts))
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


def _check_chunking(given: dict[str, Any], offsets: list[int] | None) -> None:
    """The arguments that only the chunked functions have."""
    for name, is_given, purpose in (
        ("cp_context", given["cp_context"] is not None, "context parallelism"),
        ("use_graph", given["use_graph"], "graph capture"),
        ("max_num_seqs", given["max_num_seqs"] is not None, "graph capture"),
    ):
        if is_given:
            raise InputError(f"{name} is for {purpose}, which linattn.fla does not support")
    size, on_cpu, indices = given["chunk_size"], given["cu_seqlens_cpu"], given.get("chunk_indices")
    if type(size) is not int or size not in (16, 32, 64):
        raise InputError(f"chunk_size is {size!r}; expected 16, 32 or 64")
    if on_cpu is not None and _integers("cu_seqlens_cpu", on_cpu) != offsets:
        raise InputError("cu_seqlens_cpu differs from cu_seqlens; expected the same offsets")
    if indices is not None:
        counts = (ceil_div(end - start, size) for start, end in itertools.pairwise(offsets or ()))
        chunks = [[row, chunk] for row, count in enumerate(counts) for chunk in range(count)]
        if _integers("chunk_indices", indices, axes=2) != chunks:
            raise InputError("chunk_indices differs from the (sequence, chunk) pairs that cu_seqlens gives")


def _kda_gates(given: dict[str, Any]) -> dict[str, Any]:
    """Models keep `A_log` and `dt_bias` in several shapes, and the real kernels read them as flat."""
    for name in ("g", "beta"):
        if given[name] is None:
            raise InputError(f"{name} is None; expected a tensor")
    return {name: given[name].flatten() for name in ("A_log", "dt_bias") if isinstance(given[name], Tensor)}


def _lower_bound(given: dict[str, Any]) -> float | None:
    bound, activates, is_safe = given.get("lower_bound"), given["use_gate_in_kernel"], given.get("safe_gate")
    if bound is None:
        if is_safe and activates:
            raise InputError("safe_gate=True with use_gate_in_kernel=True needs lower_bound")
    elif not isinstance(bound, int | float) or not -math.inf < bound < 0:
        raise InputError(f"lower_bound is {bound!r}; expected a finite number below 0")
    elif not (activates or is_safe):
        raise InputError("lower_bound is given without use_gate_in_kernel=True, so it would have no effect")
    return bound


def _apply(given: dict[str, Any], *, is_chunked: bool, is_kda: bool) -> tuple[Any, ...]:
    """The results of a public function, from its arguments by name."""
    offsets = None if given["cu_seqlens"] is None else _integers("cu_seqlens", given["cu_seqlens"])
    shapes, given = (_KDA_SHAPES, given | _kda_gates(given)) if is_kda else (_SHAPES, given)
    if is_chunked:
        _check_chunking(given, offsets)
    elif getattr(given["beta"], "ndim", 0) == 4:
        shapes = shapes | {"beta": "B,T,HV,V"}
    if v_first := _v_first(given["state_v_first"], given["others"]):
        shapes = shapes | {"initial_state": "N,HV,V,K"}

    def turned(state: Tensor) -> Tensor:
        return state.transpose(-1, -2).contiguous() if v_first else state

    x = _checked(given, shapes, None if offsets is None else len(offsets) - 1)
    g = _log_decay(x, given["use_gate_in_kernel"], _lower_bound(given))
    beta = _strength(x, given["use_beta_sigmoid_in_kernel"], given["allow_neg_eigval"])
    normalises = bool(given["use_qk_l2norm_in_kernel"])
    rule = _Rule.of(
        x, g, beta, offsets, backend=given["backend"], scale=given["scale"], use_qk_l2norm=normalises
    )
    initial = turned(x["initial_state"]) if "initial_state" in x else None
    out, state = rule(initial)
    like = given["q" if is_chunked else "v"]
    final = turned(state).to(like.device) if given["output_final_state"] else None
    results = (out.to(like.device, like.dtype), final)
    if not given.get("return_intermediate_states"):
        return results
    states = rule.entering(
        torch.zeros_like(state) if initial is None else initial.float(), given["chunk_size"]
    )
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
    """The gated delta rule. For each token, S = exp(g) S, then S += k ⊗ beta (v - k S), and out = scale q S.

    q, k: [B,T,H,K]. v: [B,T,HV,V]. Any floating-point type and device; float64 is computed as float32.
    g: [B,T,HV], log decays from 0 to -inf.
    beta: [B,T,HV], how strongly each token is written.
    scale: K^-0.5 by default.
    initial_state: [N,HV,K,V]; zeros by default.
    output_final_state: whether to return the state after the last token.
    use_qk_l2norm_in_kernel: divides q and k by sqrt(sum(x²) + 1e-6) first.
    use_beta_sigmoid_in_kernel: takes sigmoid(beta), or with `allow_neg_eigval` twice that.
    use_gate_in_kernel: takes -exp(A_log) softplus(g + dt_bias) as the log decay. `A_log` and the
        optional `dt_bias` are [HV].
    state_v_first: all states are [...,V,K]. `transpose_state_layout` is its older name.
    cu_seqlens: [N+1] offsets, from 0 to T, of sequences packed end to end with B = 1.
    cu_seqlens_cpu, chunk_indices: not needed; they must agree with `cu_seqlens`.
    return_intermediate_states: whether to return the state before every `chunk_size` tokens, which is
        16, 32 or 64.
    disable_recompute: changes no result. The backward pass always computes the states again.
    cp_context, use_graph, max_num_seqs: refused unless left at their defaults.
    backend: the device, as for `linattn.run`.

    Returns the output [B,T,HV,V] in the type of `q`, and the float32 final state [N,HV,K,V] or None.
    The intermediate states come third, as [B,chunks,HV,K,V] in the type of `k`. All are on `q`'s device,
    and can be differentiated once in every floating-point tensor.

    Raises `InputError` for shapes that disagree, and an argument that is unknown or would have no effect;
    `BackendError` if the device is absent or fails.
    """
    return _apply(locals(), is_chunked=True, is_kda=False)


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
    """The gated delta rule, with optional gates for the state's rows and columns.

    q, k: [B,T,H,K]. v: [B,T,HV,V].
    g, gk, gv: [B,T,HV], [B,T,HV,K] and [B,T,HV,V], the log decays of the whole state, of its rows and of
        its columns. Those that are given add up.
    beta: [B,T,HV] or [B,T,HV,V]; ones by default. The latter and `gv` are slow.

    The other arguments and the errors are those of `chunk_gated_delta_rule`. Returns the output
    [B,T,HV,V] in the type of `v`, and the float32 final state [N,HV,K,V] or None, on `v`'s device.
    """
    return _apply(locals(), is_chunked=False, is_kda=False)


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
    """Kimi Delta Attention: the gated delta rule with a decay for each row of the state.

    q, k: [B,T,H,K]. v: [B,T,HV,V]. g: [B,T,HV,K], log decays. beta: [B,T,HV].
    use_gate_in_kernel: takes -exp(A_log) softplus(g + dt_bias) as the log decay. `A_log` has HV elements
        and `dt_bias` HV·K, in any shape; both are zeros by default.
    lower_bound: a number below 0, with which the log decay is lower_bound sigmoid(exp(A_log) (g + dt_bias)).
    safe_gate: changes no result, since gates of any size are safe here. With `use_gate_in_kernel` it
        needs `lower_bound`.

    The other arguments and the errors are those of `chunk_gated_delta_rule`. Returns the output
    [B,T,HV,V] in the type of `q`, the float32 final state [N,HV,K,V] or None, and if asked for, the
    intermediate states [B,chunks,HV,K,V].
    """
    return _apply(locals(), is_chunked=True, is_kda=True)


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
    """Kimi Delta Attention, as `chunk_kda` computes it.

    q, k: [B,T,H,K]. v: [B,T,HV,V]. g: [B,T,HV,K], log decays. beta: [B,T,HV], or, slowly, [B,T,HV,V].

    The other arguments and the errors are those of `chunk_kda`. Returns the output [B,T,HV,V] in the type
    of `v`, and the float32 final state [N,HV,K,V] or None, on `v`'s device.
    """
    return _apply(locals(), is_chunked=False, is_kda=True)
