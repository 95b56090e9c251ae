"""Words of a table that depend on how many drafts were accepted, which the device knows before the host.

The host plans a pass as if all had been, and lists what each word is otherwise. The pass's first launch
puts the right values in place, so no other kernel needs to know.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from linattn.integers import power_of_four
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor

MOST_DRAFTS = 7  # of one sequence in a pass
_VALUES = MOST_DRAFTS + 1
_ROW_WORDS = 12
_FEWEST_ROWS = 64


class Choice(NamedTuple):
    """A word, and its value for each count of accepted drafts from 0 up."""

    word: int
    source: int  # where that count is: a sequence of the call, or else a place on the device
    values: Sequence[int]


def by_accepted(value: int, drafts: int) -> range:
    """Those of a position, or the like, that has this `value` if all the drafts are accepted."""
    return range(value - drafts, value + 1)


class Doubt(NamedTuple):
    """Drafts that a pass has verified, while the host has not read how many it accepted."""

    place: int  # of that count on the device
    drafts: int

    def choice(self, word: int, value: int) -> Choice:
        """For a word that has this `value` if all are accepted, and one less for each that is not."""
        return Choice(word, self.place, by_accepted(value, self.drafts))


def _host(a: Any) -> None:
    rows = a.words[a.first :][: a.items * _ROW_WORDS].reshape(a.items, _ROW_WORDS)
    for word, place, _, _, *values in rows.tolist():
        if word >= 0:
            a.words[word] = values[min(max(a.accepted[place], 0), _VALUES - 1)]


CHOOSE_WORDS = Kernel("choose_words", reads="accepted", updates="words", ints="items first", host=_host)


def choice_words(choices: int) -> int:
    """The size of a table for so many. Few sizes are told apart."""
    return _ROW_WORDS * power_of_four(max(choices, _FEWEST_ROWS))


def choice_table(choices: Sequence[Choice], words: int) -> np.ndarray:
    """As choose_words.cl reads it."""
    table = np.full((words // _ROW_WORDS, _ROW_WORDS), -1, np.int32)
    if choices:
        table[: len(choices)] = [
            (word, place, 0, 0, *values, *[values[-1]] * (_VALUES - len(values)))
            for word, place, values in choices
        ]
    return table.ravel()


def add_choices(graph: Graph, words: Tensor, first: int, accepted: Tensor) -> None:
    """Changes `words`, which from `first` on are a `choice_table`."""
    rows = (words.size - first) // _ROW_WORDS
    graph.launch_items(CHOOSE_WORDS, rows, accepted=accepted, words=words, first=first)
