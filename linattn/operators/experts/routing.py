"""How `experts` chooses and weighs a row's experts: the settings, the float64 form and the launch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from linattn.operators.activation.reference import sigmoid
from linattn.operators.experts.cache import MAX_EXPERTS
from linattn.operators.teams import TEAM_VALUES, whole_team
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor

MAX_TOP = 64
MAX_GROUPS = 64


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """The places of each row's largest values, in order. NaN comes first, and of equal ones the first."""
    return np.argsort(-np.nan_to_num(values, nan=np.inf, neginf=-np.inf), axis=1, kind="stable")[:, :count]


class Routing(NamedTuple):
    """The parameters of `experts` that have these names."""

    top_k: int
    normalize: bool = True
    scoring: str = "softmax"
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    eps: float = 1e-20

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> Routing:
        return cls(**{name: params[name] for name in cls._fields if name in params})

    def fault(self, experts: int) -> str | None:
        """Why it cannot choose among so many experts, if it cannot."""
        if self.groups > 1 and (
            self.groups > MAX_GROUPS or experts % self.groups or experts < 2 * self.groups
        ):
            return (
                f"{experts} experts are in {self.groups} groups; expected up to {MAX_GROUPS} equal groups of "
                "at least 2"
            )
        if self.top_groups > self.groups:
            return f"top_groups is {self.top_groups}; expected at most the {self.groups} groups"
        most = min(experts // self.groups * self.top_groups, MAX_TOP)
        return f"top_k is {self.top_k}; expected at most {most}" if self.top_k > most else None

    def _within_best_groups(self, merits: np.ndarray) -> np.ndarray:
        by_group = merits.reshape(len(merits), self.groups, -1)
        best = _largest(np.sort(by_group, axis=2)[..., -2:].sum(axis=2), self.top_groups)
        is_kept = np.zeros(by_group.shape[:2], bool)
        np.put_along_axis(is_kept, best, True, axis=1)
        return np.where(is_kept[..., None], by_group, -np.inf).reshape(merits.shape)

    def route(self, logits: np.ndarray, bias: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Each row's experts, the best first, and their shares."""
        if self.scoring == "softmax":
            chosen = _largest(logits, self.top_k)
            weights = np.exp(logits - logits.max(axis=1, keepdims=True))
            shares = np.take_along_axis(weights, chosen, axis=1)
            total = (shares if self.normalize else weights).sum(axis=1, keepdims=True)
            return chosen, self.scale * shares / total
        weights = sigmoid(logits)
        merits = weights if bias is None else weights + bias
        if self.groups > 1:
            merits = self._within_best_groups(merits)
        chosen = _largest(merits, self.top_k)
        shares = np.take_along_axis(weights, chosen, axis=1)
        total = shares.sum(axis=1, keepdims=True) + self.eps if self.normalize else 1
        return chosen, self.scale * shares / total


def _host(a: Any) -> None:
    routing = Routing(
        top_k=a.TOP,
        normalize=a.NORMALIZE,
        scoring="sigmoid" if a.SIGMOID else "softmax",
        scale=a.scale,
        groups=a.EXPERT_GROUPS,
        top_groups=a.top_groups,
        eps=a.eps,
    )
    logits = a.logits[: a.groups * a.experts].reshape(a.groups, -1).astype(np.float64)
    chosen, shares = routing.route(logits, None if a.bias is None else a.bias[: a.experts].astype(np.float64))
    a.shares[: shares.size] = shares.ravel()
    a.chosen[: 2 * chosen.size] = np.stack([chosen.ravel(), np.arange(chosen.size)], axis=1).ravel()


ROUTE = Kernel(
    "experts_route",
    reads="logits bias",
    writes="chosen shares",
    ints="experts top_groups",
    floats="scale eps",
    constants="TEAM TOP NORMALIZE SIGMOID EXPERT_GROUPS",
    shared={
        "keys": ("uint4", str(MAX_EXPERTS // 4)),
        "group_keys": ("uint", "EXPERT_GROUPS"),
        "chosen_logits": ("float", "TOP"),
        **TEAM_VALUES,
    },
    host=_host,
)


def add_routing(
    graph: Graph, routing: Routing, logits: Tensor, bias: Tensor | None, chosen: Tensor, shares: Tensor
) -> None:
    """Adds the launch that writes `chosen` and `shares`, as experts_route.cl has them."""
    tokens = shares.size // routing.top_k
    team = whole_team(graph.device, 256)
    graph.launch(
        ROUTE,
        tokens,
        team,
        logits=logits,
        bias=bias,
        chosen=chosen,
        shares=shares,
        experts=logits.size // tokens,
        top_groups=routing.top_groups,
        scale=routing.scale,
        eps=routing.eps,
        TEAM=team,
        TOP=routing.top_k,
        NORMALIZE=routing.normalize,
        SIGMOID=routing.scoring == "sigmoid",
        EXPERT_GROUPS=routing.groups,
    )
