"""Lets the experts that a prompt needs cross the bus while the layer before them computes.

No launch runs on past a barrier. So such a fetch is cut into shares, and each goes just before
one of that layer's launches, which shares nothing with it and therefore runs beside it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

from linattn.operators.experts.cache import ASSIGN, FETCH
from linattn.runtime.graph import Launch

_SMALLEST_SHARE = 1 / 64  # of a layer's work, that a launch must have to be given some fetching


def _assigns_all(launch: Launch) -> bool:
    return launch.kernel is ASSIGN and launch.tensors[ASSIGN.buffers.index("routes")] is None


def _share(fetch: Launch, start: float, stop: float, waits: bool = False) -> Launch:
    return fetch._replace(
        scalars=(*fetch.scalars[:-2], start, stop), work=fetch.work * (stop - start), waits=waits
    )


def _interleaved(early: Sequence[Launch], others: Sequence[Launch]) -> Iterator[Launch]:
    """Each of the `others` gets a share of the fetching like its share of their work."""
    yield from (launch for launch in early if launch.kernel is ASSIGN)
    fetches = deque(launch for launch in early if launch.kernel is FETCH)
    least = _SMALLEST_SHARE * sum(launch.work for launch in others)
    computing = sum(launch.work for launch in others if launch.work > least)
    fetching, done = sum(fetch.work for fetch in fetches), 0.0
    for launch in others:
        due = fetching * launch.work / computing if launch.work > least else 0
        is_first = True
        while fetches and due > 0:
            stop = done + due / fetches[0].work
            yield _share(fetches[0], done, min(stop, 1), waits=is_first)
            is_first = False
            if stop < 1:
                done = stop
                break
            due = (stop - 1) * fetches.popleft().work
            done = 0
        yield launch
    for fetch in fetches:
        yield _share(fetch, done, 1)
        done = 0


def overlapped(launches: Sequence[Launch]) -> list[Launch]:
    """The launches, with each layer's early fetches among those since the last such layer's."""
    result: list[Launch] = []
    early: list[Launch] = []
    others: list[Launch] = []
    for launch in launches:
        if _assigns_all(launch) or (early and launch.kernel is FETCH):
            early.append(launch)
            continue
        if early:
            result += _interleaved(early, others)
            early, others = [], []
        others.append(launch)
    return result + others
