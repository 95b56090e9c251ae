"""The Mamba-2 mixer, and how files lay out its weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from linattn.blocks.basic import Linear, RMSNorm, silu
from linattn.blocks.mixers import MAX_HEADS, Convolution, DecayGates, convolution_inputs, recurrent
from linattn.models.graph import Value
from linattn.models.weights import Weights
from linattn.operators.delta.stage_ops import MAX_HEAD


def _is_no_limit(limit: Any) -> bool:
    """Configs spell infinity in several ways."""
    return limit in ([0, math.inf], [0, {"__float__": "Infinity"}], [0, 1e30])


@dataclass
class Mamba2:
    """S = exp(A dt) S + B (x) dt x and y = S^T C + D x, after a `convolution` and SiLU.

    That is linear attention with C, B and x as q, k and v.

    cbx: projects to C, B and x, side by side. Each of `groups` has one B and one C of `state_size`.
    gates: give A dt and dt.
    skip: D, a NumPy vector.
    z, norm: the result is multiplied by the SiLU of this projection, and normalised by group unless `norm`
        is None.
    out: the last projection.
    norm_before_gate: whether the norm comes before z instead.
    """

    cbx: Linear
    z: Linear
    gates: DecayGates
    convolution: Convolution
    skip: np.ndarray
    norm: RMSNorm | None
    out: Linear
    groups: int
    state_size: int
    norm_before_gate: bool = False

    @staticmethod
    def check_heads(weights: Weights, groups: int, state_size: int, heads: int, channels: int) -> None:
        """Refuses `weights` unless `groups` with this `state_size` can serve `heads` of `channels` in all."""
        if (
            heads % groups
            or channels % heads
            or heads > MAX_HEADS
            or max(state_size, channels // heads) > MAX_HEAD
        ):
            weights.config.refuse(
                f"it has {channels} Mamba channels in {heads} heads and {groups} groups, with states of "
                f"{state_size}; expected equal groups of equal heads, and sizes of at most {MAX_HEAD}"
            )

    @classmethod
    def read(
        cls,
        weights: Weights,
        module: str,
        *,
        heads: int,
        channels: int,
        groups: int,
        state_size: int,
        taps: int,
        eps: float | None,
        in_has_bias: bool = False,
        conv_has_bias: bool = True,
        out_has_bias: bool = False,
        multipliers: Sequence[float] = (1, 1, 1, 1, 1),
    ) -> Mamba2:
        """The mixer `module` of `weights`, with `heads` of `channels` in all, and `groups` of `state_size`.

        taps: of the convolution.
        eps: of the norm, or None if there is no norm.
        in_has_bias, conv_has_bias, out_has_bias: whether `in_proj`, `conv1d` and `out_proj` have biases.
        multipliers: of the five parts of `in_proj`'s result, which are z, x, B, C and dt in turn.
        """
        config = weights.config
        limit = config.spelling("mamba_dt_limit", "time_step_limit")
        config.get(limit, None, _is_no_limit, "no limit, [0, Infinity]")
        cls.check_heads(weights, groups, state_size, heads, channels)
        width = config.count("hidden_size")
        keys = groups * state_size
        convolved = channels + 2 * keys
        of_z, of_x, of_b, of_c, of_dt = multipliers

        whole = Linear.read(weights, f"{module}.in_proj", channels + convolved + heads, width, in_has_bias)
        x, b, c = np.split(np.arange(convolved), [channels, channels + keys])
        order = np.concatenate([c, b, x])
        dt = (
            whole.select(slice(-heads, None))
            .scaled(of_dt)
            .shifted(weights.values(f"{module}.dt_bias", heads))
        )
        if weights.is_gguf:
            rates = weights.values(f"{module}.A_log", heads, 1)[:, 0]
            skip = weights.values(f"{module}.D", heads, 1)[:, 0]
        else:
            rates = -np.exp(weights.values(f"{module}.A_log", heads))
            skip = weights.values(f"{module}.D", heads)
        norm = None
        if eps is not None:
            shape = (groups, channels // groups) if weights.is_gguf else (channels,)
            norm = RMSNorm(weights.values(f"{module}.norm.weight", *shape).reshape(groups, -1), eps)
        convolution = Convolution.read(weights, f"{module}.conv1d", convolved, taps, conv_has_bias)
        factors = np.array([of_x, of_b, of_c], np.float32).repeat([channels, keys, keys])
        convolution = convolution._replace(weight=convolution.weight * factors[:, None])
        return cls(
            cbx=whole.select(channels + order),
            z=whole.select(slice(channels)).scaled(of_z),
            gates=DecayGates(dt, dt, rates, strength="softplus"),
            convolution=convolution.select(order),
            skip=skip,
            norm=norm,
            out=Linear.read(weights, f"{module}.out_proj", width, channels, out_has_bias),
            groups=groups,
            state_size=state_size,
        )

    def __call__(self, x: Value) -> Value:
        cbx, z = self.cbx(x), self.z(x)
        g, dt = self.gates(x)
        y = recurrent(
            "linear_attention",
            {"qkv": cbx, "g": g, "dt": dt},
            convolution_inputs(self.convolution) | {"skip": self.skip},
            width=cbx.width - 2 * self.groups * self.state_size,
            num_k_heads=self.groups,
            head_k_dim=self.state_size,
            scale=1.0,
            delta=False,
            use_qk_l2norm=False,
        )
        if self.norm is None:
            return self.out(y * silu(z))
        if self.norm_before_gate:
            return self.out(self.norm(y) * silu(z))
        return self.out(self.norm(y * silu(z)))
