"""A table in which sequences come and go, while its stores keep their buffers.

Recorded passes therefore stay valid. A sequence runs in one of a fixed number of slots. One that has been
*parked* keeps its pages, and has its recurrent state in a buffer of its own, which is much smaller than a
slot with a journal. It cannot advance, but new sequences can start from it.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence

import numpy as np

from linattn import dtypes
from linattn.api import edits
from linattn.api.sequence_table import Format, LayerKind, SequenceTable, with_rows
from linattn.integers import round_up
from linattn.interrupts import Assignment
from linattn.memory.layer import Holding, Layer, LayerSettings, Ledger
from linattn.memory.page_format import PAGE, PageFormat, page_count
from linattn.memory.page_store import PageStore, reserve_pages
from linattn.memory.pages import CacheSettings, PageLedger, Segment, Usage, listed, numbers
from linattn.memory.slots import SlotFormat, SlotLedger, SlotStore
from linattn.operators.attention.append import page_copies
from linattn.operators.attention.segments import paged
from linattn.operators.edit import Work
from linattn.operators.recurrent.parking import parked_bytes, parking
from linattn.runtime.buffers import Buffer
from linattn.runtime.device import Device

_NO_SLOT = -2


class Footprint:
    """The memory that a model's sequences take. `has_predictor` is as in a `SequenceTable`."""

    def __init__(
        self, settings: Sequence[LayerSettings], formats: Sequence[Format], has_predictor: bool
    ) -> None:
        self.has_predictor = has_predictor
        self.settings = settings
        self.formats = formats
        self._slots = [format for format in formats if isinstance(format, SlotFormat)]
        self._caches = [
            (own, format)
            for own, format in zip(settings, formats, strict=True)
            if isinstance(own, CacheSettings) and isinstance(format, PageFormat)
        ]
        self.parked_bytes = sum(
            round_up(self._slots.count(format) * parked_bytes(format), 256) for format in set(self._slots)
        )
        # The tokens that a sequence must take before it can rewind: a parked state has no journal.
        self.lookback = max(
            (format.shape.conv_width - 1 for format in self._slots if format.history), default=0
        )
        self.window = max((own.window or 0 for own, _ in self._caches), default=0)  # the widest, or 0
        # Whether a new sequence can start from any length of another.
        self.can_cut = not self._slots and not self.window

    def slot_bytes(self, count: int) -> int:
        return sum(round_up(4 * count * size, 256) or 256 for x in self._slots for size in x.sizes.values())

    def pages(self, settings: CacheSettings, tokens: int, piece: int) -> int:
        """The most pages of a sequence in such a cache on its way to a length, `piece` tokens at a time."""
        if not settings.window:
            return page_count(tokens)
        return min(page_count(tokens), page_count(settings.window + settings.history + piece) + 1)

    def cache_bytes(self, tokens: int, piece: int) -> int:
        return sum(self.pages(settings, tokens, piece) * format.nbytes for settings, format in self._caches)


class PagedKind:
    """The pages of the attention layers of one kind."""

    def __init__(self, kind: LayerKind, settings: CacheSettings) -> None:
        self.settings = settings
        self.layers = kind.numbers
        self.cell = kind.cell
        self.stores = [store for store in kind.stores if isinstance(store, PageStore)]
        self.page_bytes = len(self.stores) * self.stores[0].usage.page_bytes  # in all its layers
        self.allocated = 0  # pages

    @property
    def ledger(self) -> PageLedger:
        assert isinstance(self.cell.ledger, PageLedger)
        return self.cell.ledger

    def _usage(self) -> Usage:
        for store in self.stores:
            store.settle()
        return self.stores[0].usage

    def lacking(self, counts: Mapping[int, int]) -> int:
        """The pages that must be freed or allocated before sequences can take so many tokens, by id."""
        needed = self.ledger.chosen(list(counts)).needs(list(counts.values()), self._usage())
        return len(needed) - self.free() if needed else 0

    def free(self) -> int:
        return int(np.count_nonzero(numbers(self._usage().counts) == 0))

    def first_page(self, id: int) -> int:
        """The oldest that a sequence keeps, counted from its token 0."""
        return self.ledger.first_token(id) // PAGE

    def _bare_row(self, length: int, peak: int) -> PageLedger:
        return PageLedger.empty(self.ledger.format, self.settings, 1)._replace(
            lengths=(length,), peaks=(peak,)
        )

    def pages_of(self, length: int, peak: int) -> int:
        """How many a sequence keeps at a length, if it once had `peak` tokens."""
        return page_count(length) - self._bare_row(length, peak).first_token(0) // PAGE

    def new_row(self, length: int, peak: int) -> PageLedger:
        """Such a sequence, in pages that are free."""
        _, pages = self._usage().take(self.pages_of(length, peak))
        return self._bare_row(length, peak)._replace(pages=(listed(pages),))

    def read(self, id: int, first: int, end: int) -> dict[int, np.ndarray]:
        """The bytes of a sequence's pages `first` to `end`, by layer."""
        pages, found = numbers(self.ledger.between(id, first, end)), {}
        for layer, store in zip(self.layers, self.stores, strict=True):
            found[layer] = np.empty((len(pages), store.usage.page_bytes), np.uint8)
            for part, buffer, offset in store.runs(pages):
                store.device.runtime.read_into(buffer, found[layer][part].reshape(-1), offset)
        return found

    def write(self, id: int, first: int, data: Mapping[int, np.ndarray]) -> None:
        """Fills a sequence's pages from `first` on, as far as it and each layer's `data` go."""
        for layer, store in zip(self.layers, self.stores, strict=True):
            given = data[layer].reshape(-1, store.usage.page_bytes)
            for part, buffer, offset in store.runs(
                numbers(self.ledger.between(id, first, first + len(given)))
            ):
                store.device.runtime.write(buffer, given[part], offset)

    def grow(self, pages: int) -> None:
        usage = self._usage()
        starts = range(0, pages, usage.segment_pages)
        new = [Segment(self.allocated + start, min(usage.segment_pages, pages - start)) for start in starts]
        reserve_pages(self.stores, usage._replace(segments=(*usage.segments, *new)).counted(numbers()))
        self.allocated += pages

    def unshare(self, id: int) -> None:
        """Gives a sequence its own copy of a last page that is shared and part full. One must be free."""
        row, usage = self.ledger.chosen([id]), self._usage()
        if not row.lengths[0] % PAGE or not row.needs([1], usage):
            return
        _, (target,) = usage.take(1)
        copies = page_copies([(int(numbers(*row.pages)[-1]), target)], usage, usage)
        work = [Work(store.device, *paged(row.format, copies), store.buffers) for store in self.stores]
        row = row._replace(pages=(row.pages[0][:-4] + listed([target]),))
        self.recount()
        edits.submit(work, [(self.cell, "ledger", self.ledger.with_rows([id], row))])

    def recount(self) -> None:
        for store in self.stores:
            store.recount()


class SequencePool(SequenceTable):
    """It starts with no sequence, no page, and `slots` slots. Hold the runtime's lock."""

    def __init__(self, device: Device, footprint: Footprint, slots: int) -> None:
        layers = [Layer(settings) for settings in footprint.settings]
        for layer, format in zip(layers, footprint.formats, strict=True):
            if isinstance(format, SlotFormat):
                layer.held = Holding(SlotStore(device, format, slots), SlotLedger.empty(format, 0))
            else:
                assert isinstance(layer.settings, CacheSettings)
                store = PageStore(device, format, layer.settings)
                store.usage = store.usage._replace(keeps_empty=True)
                layer.held = Holding(store, PageLedger.empty(format, layer.settings, 0))
        super().__init__(device, layers, footprint.formats, footprint.has_predictor)
        self.footprint = footprint
        self.slots = slots
        self._recurrent = [kind for kind in self.kinds if isinstance(kind.cell.ledger, SlotLedger)]
        self.paged = [
            PagedKind(kind, settings)
            for kind in self.kinds
            if isinstance(settings := layers[kind.numbers[0]].settings, CacheSettings)
        ]
        self._free_ids: list[int] = []
        self._slot_of: dict[int, int] = {}  # of each running sequence
        self._parked: dict[int, list[Buffer]] = {}  # a buffer for each kind of recurrent layer

    @property
    def nbytes(self) -> int:
        pages = sum(kind.allocated * kind.page_bytes for kind in self.paged)
        return self.footprint.slot_bytes(self.slots) + pages + len(self._parked) * self.footprint.parked_bytes

    def _rows(self, id: int, source: int | None, length: int, slot: int) -> list[Assignment]:
        """The changes that give a sequence a slot, and the pages of another up to a length."""
        changes: list[Assignment] = []
        for kind in self.kinds:
            ledger = kind.cell.ledger
            row: Ledger
            if isinstance(ledger, SlotLedger):
                row = SlotLedger(
                    ledger.format, (length,), places=(2 * slot,), bases=(length,), peaks=(length,)
                )
            elif isinstance(ledger, PageLedger) and source is not None:
                row = ledger.chosen([source]).rewound((ledger.lengths[source] - length,))
            else:
                assert isinstance(ledger, PageLedger)
                row = PageLedger.empty(ledger.format, CacheSettings(), 1)
            changes.append((kind.cell, "ledger", with_rows(ledger, [id], row)))
        for pages in self.paged:
            pages.recount()
        return changes

    def _slot_format(self, kind: LayerKind) -> SlotFormat:
        format = self.formats[kind.numbers[0]]
        assert isinstance(format, SlotFormat)
        return format

    def _next_id(self) -> int:
        return heapq.heappop(self._free_ids) if self._free_ids else len(self.lengths)

    def start(self, source: int | None = None, length: int = 0) -> int:
        """A new running sequence: an empty one, or one that has the first `length` tokens of `source`.

        Unless the model `can_cut`, that is all of a parked one. A slot must be free.
        """
        id = self._next_id()
        slot = min(set(range(self.slots)) - set(self._slot_of.values()))
        parked = self._parked.get(source, []) if source is not None else []
        work = []
        for index, kind in enumerate(self._recurrent):
            work.append(parking(kind.cell.ledger, kind.stores, 2 * slot, parked[index] if parked else None))
        edits.submit(work, self._rows(id, source, length, slot))
        self._slot_of[id] = slot
        return id

    def park(self, id: int, keeps_running: bool) -> int:
        """Parks a running sequence, or with `keeps_running` a copy of it. Returns the parked one's id."""
        self.catch_up([id])
        work, buffers = [], []
        for kind in self._recurrent:
            ledger = kind.cell.ledger
            assert isinstance(ledger, SlotLedger)
            nbytes = len(kind.stores) * parked_bytes(ledger.format)
            buffers.append(self.device.runtime.pool.take(nbytes, exact=True))
            work.append(parking(ledger, kind.stores, ledger.places[id], buffers[-1], saves=True))
        parked = self._next_id() if keeps_running else id
        edits.submit(work, self._rows(parked, id, self.lengths[id], _NO_SLOT))
        self._slot_of.pop(parked, None)
        self._parked[parked] = buffers
        return parked

    def read_parked(self, id: int) -> list[np.ndarray]:
        """The bytes of a parked sequence's recurrent states, for each kind of layer."""
        sizes = [len(kind.stores) * parked_bytes(self._slot_format(kind)) for kind in self._recurrent]
        pairs = zip(self._parked[id], sizes, strict=True)
        return [self.device.runtime.read(buffer, (size,), dtypes.UINT8) for buffer, size in pairs]

    def add_parked(self, length: int, peaks: Sequence[int], recurrent: Sequence[np.ndarray]) -> int:
        """A new parked sequence with those bytes. The pages that it takes must be free, and then filled."""
        buffers = [self.device.runtime.pool.take(data.nbytes, exact=True) for data in recurrent]
        for buffer, data in zip(buffers, recurrent, strict=True):
            self.device.runtime.write(buffer, data)
        rows = [kind.new_row(length, peak) for kind, peak in zip(self.paged, peaks, strict=True)]
        id = self._next_id()
        changes = self._rows(id, None, length, _NO_SLOT)
        for kind, row in zip(self.paged, rows, strict=True):
            changes.append((kind.cell, "ledger", kind.ledger.with_rows([id], row)))
        edits.submit((), changes)
        self._parked[id] = buffers
        return id

    def remove(self, id: int) -> None:
        edits.submit((), self._rows(id, None, 0, _NO_SLOT))
        self._slot_of.pop(id, None)
        self._parked.pop(id, None)
        heapq.heappush(self._free_ids, id)
