"""A model's sequences: one table for all its layers.

A sequence's id is its row. The row gives its length, its slot and its pages, which are the same in all
layers of a kind, so those share one ledger. A model's `ModelState` is a table of its own sequences, and an
`Engine` has one in which sequences come and go (`sequence_pool.py`).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from linattn.api import edits, step
from linattn.api.capture import Capture, Verdicts
from linattn.api.replay import alike
from linattn.api.single_call import take_on_copies
from linattn.interrupts import Assignment
from linattn.memory.layer import Holding, Layer, Ledger, LedgerCell, OpenHolding, Store
from linattn.memory.page_format import PageFormat
from linattn.memory.page_store import PageStore
from linattn.memory.pages import CacheSettings, PageLedger
from linattn.memory.slots import SlotFormat, SlotLedger, SlotStore
from linattn.operators.call import Call
from linattn.operators.edit import Work
from linattn.operators.recurrent.edits import rewinding
from linattn.operators.recurrent.tentative import catching_up
from linattn.runtime.device import Device

Format = SlotFormat | PageFormat


class LayerKind(NamedTuple):
    """Layers that hold the same, and the ledger that they share."""

    numbers: tuple[int, ...]
    stores: list[Store]
    cell: LedgerCell


class LayerCalls(NamedTuple):
    """The call that some layers of one kind get in a pass."""

    kind: LayerKind
    call: Call


def _opened(device: Device, layer: Layer, format: Format) -> OpenHolding:
    """A layer's holding. An unused layer gets one with a single empty sequence."""
    if layer.held.store is not None:
        return layer.held.in_use()
    if isinstance(format, SlotFormat):
        return Holding(SlotStore(device, format, 1), SlotLedger.empty(format, 1)._replace(is_fresh=True))
    assert isinstance(layer.settings, CacheSettings)
    return Holding(PageStore(device, format, layer.settings), PageLedger.empty(format, layer.settings, 1))


class SequenceTable:
    """The sequences that some layers hold. Hold the runtime's lock.

    formats: what each layer stores.
    has_predictor: whether the last layer is a predictor's cache, which passes of its own advance.
    """

    def __init__(
        self, device: Device, layers: Sequence[Layer], formats: Sequence[Format], has_predictor: bool = False
    ) -> None:
        self._predictor = len(layers) - 1 if has_predictor else None
        self.device = device
        self.layers = layers
        self.formats = formats
        self._share([_opened(device, layer, format) for layer, format in zip(layers, formats, strict=True)])

    def _share(self, holdings: Sequence[OpenHolding]) -> None:
        """Gives the layers of each kind one ledger, unless they have it already."""
        step.settle(held.store for held in holdings)
        # Spilling renumbers one layer's pages at a time, so a cache with a limit keeps its own ledger.
        kinds = [
            number
            if getattr(layer.settings, "memory_limit", None) is not None or number == self._predictor
            else (layer.settings, self.formats[number])
            for number, layer in enumerate(self.layers)
        ]
        self.kinds: list[LayerKind] = []
        changes: list[Assignment] = []
        for numbers in alike(kinds, holdings):
            own = [holdings[number] for number in numbers]
            cell = own[0].cell
            if cell.layers != len(own) or any(held.cell is not cell for held in own):
                cell = LedgerCell(cell.ledger, layers=len(own))
                own = [Holding.sharing(held.store, cell) for held in own]
            changes += [
                (self.layers[number], "held", held) for number, held in zip(numbers, own, strict=True)
            ]
            self.kinds.append(LayerKind(numbers, [held.store for held in own], cell))
        step.commit_on_devices((), changes)
        self._stores = [held.store for held in holdings]
        self._shares_stores = len(set(self._stores)) < len(self._stores)
        self._splits: dict[tuple[int, ...], list[LayerKind]] = {}

    @property
    def is_current(self) -> bool:
        """Whether nothing but this table has given its layers other ledgers."""
        return all(
            self.layers[number].held.cell is kind.cell for kind in self.kinds for number in kind.numbers
        )

    @property
    def lengths(self) -> tuple[int, ...]:
        """The tokens that each sequence has taken, by its id."""
        return self.kinds[0].cell.ledger.lengths

    @property
    def predictor_lengths(self) -> tuple[int, ...]:
        return self.kinds[-1].cell.ledger.lengths

    @property
    def takes_doubts(self) -> bool:
        """Whether a pass can be planned before the host knows which drafts of the last one stay."""
        ledgers = [kind.cell.ledger for kind in self.kinds]
        return not any(isinstance(ledger, PageLedger) and ledger.window for ledger in ledgers)

    def settle(self) -> None:
        """Brings the counts of pages up to date."""
        step.settle(self._stores)
        usages = [[store.usage for store in kind.stores] for kind in self.kinds]
        if any(own.count(own[0]) < len(own) for own in usages):
            self._share([layer.held.in_use() for layer in self.layers])  # someone has forked a single layer
            step.settle(self._stores)

    def by_kind(self, numbers: tuple[int, ...]) -> list[LayerKind]:
        """These layers, by kind. Most often they are all of one."""
        if numbers not in self._splits:
            parts = [(tuple(n for n in kind.numbers if n in numbers), kind.cell) for kind in self.kinds]
            self._splits[numbers] = [
                LayerKind(own, [self._stores[number] for number in own], cell) for own, cell in parts if own
            ]
        return self._splits[numbers]

    def advance(
        self,
        capture: Capture,
        ids: Sequence[int],
        calls: Sequence[LayerCalls],
        verdicts: Verdicts | None = None,
    ) -> None:
        """Takes a pass, in which the captured calls advance the sequences `ids`.

        Call `settle` first, and `catch_up` for those whose new tokens are not tentative. Calls with doubts
        need the `verdicts`.
        """
        is_all = list(ids) == list(range(len(self.lengths)))
        kinds = [kind for kind, _ in calls]
        groups = []
        for kind, call in calls:
            ledger = kind.cell.ledger if is_all else kind.cell.ledger.chosen(ids)
            groups.append(step.LayerGroup((call,), ledger, kind.stores, is_alone=not self._shares_stores))
        members = tuple([kind.numbers for kind in kinds])
        advances = step.reserve(groups)
        if advances is None:
            take_on_copies(capture.call_by_call(self.layers, members, groups))
            self._share([layer.held.in_use() for layer in self.layers])
            return
        commands = capture.bind(members, groups, advances, verdicts)
        changes: list[Assignment] = []
        for kind, advance in zip(kinds, advances, strict=True):
            ledger = advance.ledger if is_all else with_rows(kind.cell.ledger, ids, advance.ledger)
            changes += step.advancing([kind.cell], ledger, kind.stores, advance.kept)
        step.commit(self.device.runtime, commands, changes, self.layers)

    def catch_up(self, ids: Sequence[int]) -> None:
        """Applies the tentative tokens of these sequences to their recurrent states."""
        work: list[Work] = []
        changes: list[Assignment] = []
        for kind in self.kinds:
            ledger = kind.cell.ledger
            if not isinstance(ledger, SlotLedger) or not ledger.format.verifies:
                continue
            if lagging := [id for id in ids if ledger.bases[id] < ledger.lengths[id]]:
                after, bucket, table = catching_up(self.device, ledger.chosen(lagging))
                work += [Work(self.device, bucket, table, store.buffers) for store in kind.stores]
                changes.append((kind.cell, "ledger", ledger.with_rows(lagging, after)))
        if work:
            edits.submit(work, changes, self.layers)

    def rewind(self, counts: Mapping[int, int]) -> None:
        """Drops the last tokens of some sequences. `counts` says how many, by id."""
        self._rewind(self.kinds, counts)

    def resolve_doubts(self, rejected: Mapping[int, int]) -> None:
        """Takes note of the drafts that the last pass found to be `rejected`, and has gone on without."""
        self._rewind(self.kinds, rejected, are_earlier=True)

    def rewind_predictor(self, counts: Mapping[int, int]) -> None:
        """As `rewind`, in the predictor's cache alone."""
        self._rewind(self.kinds[-1:], counts)

    def _rewind(
        self, kinds: Sequence[LayerKind], counts: Mapping[int, int], are_earlier: bool = False
    ) -> None:
        ids, dropped = list(counts), tuple(counts.values())
        if not any(dropped):
            return
        work: list[Work] = []
        changes: list[Assignment] = []
        for kind in kinds:
            before = kind.cell.ledger.chosen(ids)
            after: Ledger
            if isinstance(before, SlotLedger) and before.format.verifies:
                after = before.shortened(dropped, are_earlier)
            elif isinstance(before, SlotLedger):
                after, bucket, table = rewinding(self.device, before, dropped)
                work += [Work(self.device, bucket, table, store.buffers) for store in kind.stores]
            else:
                assert isinstance(before, PageLedger)
                after = before.rewound(dropped)
                if after.pages != before.pages:
                    for store in kind.stores:
                        store.recount()
            changes.append((kind.cell, "ledger", with_rows(kind.cell.ledger, ids, after)))
        edits.submit(work, changes, self.layers)


def with_rows(ledger: Ledger, ids: Sequence[int], rows: Ledger) -> Ledger:
    """The ledger in which the sequences `ids` are those of `rows`, a ledger of the same kind."""
    if isinstance(ledger, SlotLedger) and isinstance(rows, SlotLedger):
        return ledger.with_rows(ids, rows)
    assert isinstance(ledger, PageLedger) and isinstance(rows, PageLedger)
    return ledger.with_rows(ids, rows)
