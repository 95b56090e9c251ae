"""The device memory of many sequences: a slot for each that runs, pages, and recurrent checkpoints.

Its stores keep their buffers as sequences come and go, so recorded passes stay valid. The ledgers of the
state's layers name only the lines of the last pass. A further holding counts the pages of the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from linattn import dtypes
from linattn.api import edits
from linattn.api.kv_cache import KVCache
from linattn.api.model_state import ModelState
from linattn.integers import round_up
from linattn.memory.layer import Holding
from linattn.memory.page_format import PAGE, PageFormat
from linattn.memory.page_store import PageStore
from linattn.memory.pages import PageLedger, Segment, Usage, listed, numbers
from linattn.memory.slots import SlotFormat, SlotLedger, SlotStore
from linattn.models.decoder import Decoder, Drawn, Part
from linattn.models.engine.memory import Line
from linattn.operators.attention.append import page_copies
from linattn.operators.attention.segments import paged
from linattn.operators.call import Tensors
from linattn.operators.copy import add_row_copies, row_table
from linattn.operators.edit import Work
from linattn.operators.recurrent.slots import slot_rows, stored_by_name
from linattn.runtime.buffers import Buffer
from linattn.runtime.graph import Graph
from linattn.runtime.tensor import Tensor


def _parts(format: SlotFormat) -> dict[str, int]:
    """The floats of a layer in a checkpoint."""
    return {"conv": format.sizes["conv"] // 2, "state": format.sizes["state"]}


class _Transfer(NamedTuple):
    """The bucket that copies a slot of each layer to a checkpoint, from one, or from zeros if there is none.

    Its buffers are the stores' and then the checkpoint's. Its table has rows for the convolution and for S.
    """

    format: SlotFormat
    layers: int
    bank: int
    saves: bool

    def add(self, graph: Graph, tensors: Tensors, table: Tensor, stored: Sequence[Tensor]) -> None:
        sizes, rows, at = self.format.sizes, slot_rows(graph.device, self.format), 0
        kept = stored[-1].view(dtypes.FLOAT32) if len(stored) > self.layers * len(sizes) else None
        for first in range(0, self.layers * len(sizes), len(sizes)):
            named = stored_by_name(self.format, stored[first : first + len(sizes)])
            banks = {
                name: x.window(self.bank * rows * sizes[name], rows * sizes[name])
                for name, x in named.items()
            }
            for index, (name, words) in enumerate(_parts(self.format).items()):
                own, pair = kept and kept.window(at, words), table.window(4 * index, 2)
                at += round_up(words, 4)
                if words and self.saves and own:
                    add_row_copies(graph, own, banks[name], pair, words)
                elif words:
                    for target in [name, *["checkpoint"] * (name == "state" and "checkpoint" in banks)]:
                        add_row_copies(graph, banks[target], own, pair, words)


class Pool:
    """Hold the runtime's lock."""

    def __init__(self, decoder: Decoder, state: ModelState) -> None:
        """`state` is unused. Its caches lose their windows, since a prefix is reused from its start."""
        self.decoder, self._device = decoder, decoder.device
        self._state = ModelState(
            {
                name: KVCache(*own.layer.settings[:2]) if isinstance(own, KVCache) else own
                for name, own in state.items()
            }
        )
        self._layers = list(self._state.layers.values())
        formats = dict(zip(self._layers, decoder.formats(self._layers), strict=True))
        self._slotted = [layer for layer, format in formats.items() if isinstance(format, SlotFormat)]
        self._paged = [layer for layer, format in formats.items() if isinstance(format, PageFormat)]
        # A model's layers of one kind are alike.
        self._slot_format: Any = formats[self._slotted[0]] if self._slotted else None
        self._page_format: Any = formats[self._paged[0]] if self._paged else None
        self.page_bytes = sum(formats[layer].nbytes for layer in self._paged)
        self.checkpoint_bytes = round_up(
            sum(round_up(4 * n, 16) for layer in self._slotted for n in _parts(formats[layer]).values()), 256
        )
        self.lookback = self._slot_format.shape.conv_width - 1 if self._slot_format else 0
        self.clear()

    def clear(self) -> None:
        """Gives all memory back."""
        self._state.reset()
        self.lines: dict[Line, None] = {}  # the least recently used first
        self.capacity = self.pages = 0  # allocated
        self._batch: list[Line] = []
        self._others: list[Holding] = []
        self._is_stale = True

    def slot_bytes(self, count: int) -> int:
        sizes = self._slot_format.sizes.values() if self._slotted else ()
        return len(self._slotted) * sum(round_up(4 * count * size, 256) or 256 for size in sizes)

    @property
    def running(self) -> list[Line]:
        return [line for line in self.lines if line.slot is not None]

    def open(self, capacity: int) -> None:
        """Allocates slots, while no line runs."""
        self.capacity, self._batch, self._is_stale = 0, [], True
        for layer in self._slotted:
            layer.held = Holding(None, None)
        for layer in self._slotted:
            layer.held = Holding(SlotStore(self._device, self._slot_format, capacity), None)
        for layer in self._paged[len(self._others) :]:
            store = PageStore(self._device, self._page_format, layer.settings)
            store.usage = store.usage._replace(keeps_empty=True)
            layer.held = Holding(store, self._page_ledger([]))
            self._others.append(Holding(store, self._page_ledger([])))
        self.capacity = capacity

    def _page_ledger(self, lines: Sequence[Line]) -> PageLedger:
        lengths, pages = tuple([line.length for line in lines]), tuple([line.pages for line in lines])
        return PageLedger(self._page_format, None, 0, lengths, (0,) * len(lines), pages)

    def _arrange(self, lines: list[Line]) -> None:
        """Makes these lines the sequences of the state."""
        if lines == self._batch and not self._is_stale:
            return
        self._batch, self._is_stale = lines, False
        columns = tuple(zip(*[line.slot or () for line in lines], strict=True)) or ((), (), ())
        slots = SlotLedger(self._slot_format, tuple([line.length for line in lines]), *columns)  # type: ignore[arg-type]
        for layer in self._slotted:
            layer.held.ledger = slots
        pages, chosen = self._page_ledger(lines), set(lines)
        others = self._page_ledger([line for line in self.lines if line not in chosen])
        for layer, holding in zip(self._paged, self._others, strict=True):
            layer.held.ledger, holding.ledger = pages, others
            holding.store.recount()

    def _read_back(self) -> None:
        for index, line in enumerate(self._batch):
            line.length = self._layers[0].held.ledger.lengths[index]
            if self._slotted:
                line.slot = tuple([column[index] for column in self._slotted[0].held.ledger[2:5]])
            if self._paged:
                line.pages = self._paged[0].held.ledger.pages[index]

    def _usage(self) -> Usage:
        self._arrange(self._batch)
        for holding in self._others:
            holding.store.settle()
        return self._others[0].store.usage

    def lacking(self, counts: dict[Line, int]) -> int:
        """The pages that must be freed or allocated before these lines can take so many tokens."""
        if not self._paged:
            return 0
        self._arrange(list(counts))
        usage = self._usage()
        needed = self._paged[0].held.ledger.needs(list(counts.values()), usage)
        return len(needed) and len(needed) - int((numbers(usage.counts) == 0).sum())

    def grow(self, pages: int) -> None:
        usage = self._usage()
        sizes = {at: min(usage.segment_pages, pages - at) for at in range(0, pages, usage.segment_pages)}
        segments = (*usage.segments, *(Segment(self.pages + at, size) for at, size in sizes.items()))
        grown = usage._replace(segments=segments).counted(numbers())
        PageStore.reserve([holding.store for holding in self._others], grown)
        self.pages += pages

    def _transfer(self, place: int, checkpoint: Buffer | None, saves: bool) -> None:
        bank, place = divmod(place, 2 * slot_rows(self._device, self._slot_format))
        table = b"".join(row_table([(row, 0) if saves else (0, row)]) for row in (place, place >> 1))
        buffers = [buffer for layer in self._slotted for buffer in layer.held.store.buffers]
        bucket = _Transfer(self._slot_format, len(self._slotted), bank, saves)
        edits.submit([Work(self._device, bucket, table, buffers + ([checkpoint] if checkpoint else []))])

    def save(self, line: Line) -> Buffer | None:
        """A checkpoint of a running line. A model without recurrent layers needs none."""
        if not self._slotted or line.slot is None:
            return None
        checkpoint = self._device.runtime.pool.take(self.checkpoint_bytes, exact=True)
        self._transfer(line.slot[0], checkpoint, saves=True)
        return checkpoint

    def start(self, line: Line, checkpoint: Buffer | None) -> None:
        """Gives a new line a slot. It has its length and its pages."""
        taken = {other.slot[0] >> 1 for other in self.lines if other.slot}
        place = 2 * min(set(range(self.capacity)) - taken)
        if self._slotted:
            self._transfer(place, checkpoint, saves=False)
        line.slot = (place, line.length, line.length)
        self.lines[line], self._is_stale = None, True

    def separate(self, line: Line) -> None:
        """Copies its last page if that is shared and part full. A pass would need another program for it."""
        if not self._paged or not line.length % PAGE:
            return
        usage, source = self._usage(), int(numbers(line.pages)[-1])
        if numbers(usage.counts)[source] > 1:
            _, (target,) = usage.take(1)
            copies = paged(self._page_format, page_copies([(source, target)], usage, usage))
            edits.submit([Work(self._device, *copies, holding.store.buffers) for holding in self._others])
            line.pages, self._is_stale = line.pages[:-4] + listed([target]), True

    def stop(self, line: Line) -> None:
        """Frees its slot."""
        line.slot, self._is_stale = None, True
        self._batch = [other for other in self._batch if other is not line]

    def drop(self, line: Line) -> None:
        """Frees its pages too."""
        self.stop(line)
        del self.lines[line]

    def run(self, parts: dict[Line, Part]) -> list[list[Drawn]]:
        self._arrange(list(parts))
        drawn = self.decoder.run(self._layers, list(parts.values()))
        self._read_back()
        return drawn

    def rewind(self, counts: dict[Line, int]) -> None:
        self._arrange(list(counts))
        self._state.rewind(list(counts.values()))
        self._read_back()
