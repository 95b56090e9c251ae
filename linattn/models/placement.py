"""Decides which weights go to a device and which stay in the host's memory, and puts them there.

What every token reads stays on the device. The rest of its room becomes caches of experts. A dense model's
overflow is read where it is, across the bus.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from linattn import dtypes
from linattn.api.arrays import Array, asarray, matrix_array
from linattn.api.expert_cache import ExpertCache
from linattn.api.weights import DeviceMatrix
from linattn.integers import ceil_div, round_up
from linattn.models.network import Network, Use
from linattn.models.weights import Rows
from linattn.operators.linear.storage import CacheShape
from linattn.runtime.device import Device

_SHARES = 4096  # steps in which the share of experts that is cached is sought


def _gib(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MiB"


class CachePlan(NamedTuple):
    shape: CacheShape
    served: Sequence[Use]

    @property
    def expert_bytes(self) -> int:
        return self.served[0].nbytes // self.shape.experts

    @property
    def nbytes(self) -> int:
        return self.shape.slots * self.expert_bytes


def _caches_of(alike: Sequence[Use], slots: int, device: Device) -> list[CachePlan]:
    """For matrices of one shape and format, with so many slots in all.

    Layers take turns among them, so that a prompt can fill one cache while it reads another.
    """
    experts = alike[0].experts
    most = device.capacity(dtypes.INT32) * 4 // (alike[0].nbytes // experts)  # slots in a binding
    count = min(len(alike), max(ceil_div(slots, max(1, most)), 2 if slots >= 2 * experts else 1))
    each = min(slots // count, most)
    fetches_early = count > 1 and each >= experts
    served = [alike[first::count] for first in range(count)]
    return [CachePlan(CacheShape(each, len(own), experts, fetches_early), own) for own in served if each]


def _slots(kinds: Sequence[Sequence[Use]], room: int) -> list[int]:
    """The same share of each kind of matrix's experts, but two layers' worth if the room allows that."""

    def slots(share: int, least: int) -> list[int]:
        counts = []
        for alike in kinds:
            total = len(alike) * alike[0].experts
            counts.append(min(total, max(total * share // _SHARES, least * alike[0].experts, 1)))
        return counts

    def nbytes(share: int, least: int) -> int:
        return sum(n * (x[0].nbytes // x[0].experts) for n, x in zip(slots(share, least), kinds, strict=True))

    least = 2 if nbytes(0, 2) <= room else 0
    steps = bisect.bisect(range(_SHARES + 1), room, key=lambda share: nbytes(share, least))
    return slots(steps - 1, least) if steps else [0] * len(kinds)


class Placement:
    """Of a network's weights, if a device has room for `budget` bytes of them."""

    def __init__(self, network: Network, device: Device, budget: int) -> None:
        self._network = network
        self._device = device
        self._uses = network.uses()
        self._on_host: set[Use] = set()
        self._caches: list[CachePlan] = []
        for use in self._uses:
            if use.is_looked_up and self.device_bytes > budget:
                self._on_host.add(use)
        if self.device_bytes > budget:
            self._cache_experts(budget)
        # The last layers overflow first. The output matrix stays longest, since drafts read it too.
        excess = self.device_bytes - budget
        by_worth = sorted(self._uses, key=lambda use: not use.is_head)
        for use in reversed(by_worth):
            if excess > 0 and isinstance(use.weight, Rows) and use not in self._on_host:
                self._on_host.add(use)
                excess -= use.nbytes

    def _cache_experts(self, budget: int) -> None:
        by_kind: dict[object, list[Use]] = defaultdict(list)
        for use in self._uses:
            if use.experts and isinstance(use.weight, Rows):
                by_kind[use.name, use.weight.format, use.weight.depth, use.nbytes, use.experts].append(use)
                self._on_host.add(use)
        kinds = list(by_kind.values())
        for alike, slots in zip(kinds, _slots(kinds, budget - self.device_bytes), strict=True):
            if slots == len(alike) * alike[0].experts:
                self._on_host -= set(alike)
            else:
                self._caches += _caches_of(alike, slots, self._device)

    @property
    def host_bytes(self) -> int:
        return sum(use.nbytes for use in self._on_host)

    @property
    def device_bytes(self) -> int:
        return self._network.nbytes - self.host_bytes + sum(cache.nbytes for cache in self._caches)

    def __str__(self) -> str:
        line = f"{_gib(self.device_bytes)} on {self._device.name}"
        if self._caches:
            cached = sum(cache.nbytes for cache in self._caches)
            share = cached / sum(use.nbytes for cache in self._caches for use in cache.served)
            line += f", of which {_gib(cached)} are a cache for {share:.0%} of the experts"
        return line + (f"; {_gib(self.host_bytes)} in host memory" if self._on_host else "")

    def _upload(self, use: Use) -> Array:
        weight = use.weight
        if not isinstance(weight, Rows):
            return asarray(weight.astype(np.float32), self._device)
        unit = weight.size // use.experts if use.experts else 8
        matrix = DeviceMatrix.empty(
            self._device, weight.format, (weight.size, weight.depth), use in self._on_host, unit
        )
        matrix.fill(weight.read, weight.factors)
        return matrix_array(matrix)

    def carry_out(self, progress: Callable[[int, int], None]) -> None:
        """Gives the network its weights. `progress` is told the bytes so far, and in all."""
        arrays, done = {}, 0
        for use in self._uses:
            arrays[use] = self._upload(use)
            done += use.nbytes
            progress(done, self._network.nbytes)
        caches = [ExpertCache(self._device, plan.shape, plan.expert_bytes) for plan in self._caches]
        for cache, plan in zip(caches, self._caches, strict=True):
            arrays.update({use: cache.serving(index, arrays[use]) for index, use in enumerate(plan.served)})
        self._network.take_weights(arrays, caches)
        self._uses, self._on_host, self._caches = [], set(), []  # they keep the files open


def working_bytes(network: Network, is_roomy: bool) -> int:
    """About the memory that a device needs beside the weights: a pass's scratch, and some states.

    Those are for a short chat, or if it `is_roomy` for a long one with its checkpoints.
    """
    rows, tokens, states = (4096, 32768, 8) if is_roomy else (2048, 4096, 2)
    widest = per_token = per_state = 0
    for node, *_ in network.body:
        matrices = [x for x in node.inputs.values() if isinstance(x, Rows)]
        if node.op == "linear":
            widest = max(widest, matrices[0].size)
        elif node.op == "experts":
            widest = max(widest, node.params["top_k"] * sum(x.depth for x in matrices))
        elif node.op == "attention":
            per_token += 2 * (node.value("k").width + node.value("v").width)
        elif node.op == "linear_attention":
            width = node.params["head_k_dim"]
            per_state += 4 * width * (node.value("qkv").width - 2 * width * node.params["num_k_heads"])
    scratch = 4 * rows * (6 * network.width + widest) + 4 * 64 * network.vocabulary
    return round_up(scratch + tokens * per_token + states * per_state, 2**20)
