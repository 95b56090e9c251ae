"""Runs a network on a device. A pass is traced once for each number of rows, and is then one submission."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from linattn import dtypes
from linattn.api import step
from linattn.api.arrays import Array
from linattn.api.capture import MOST_VERDICTS, Capture, Verdicts
from linattn.api.recording import refuse
from linattn.api.sequence_table import Format, LayerCalls, SequenceTable
from linattn.integers import bucket_size, power_of_two, round_up
from linattn.memory.layer import Layer, LayerSettings
from linattn.memory.slots import MOST_TENTATIVE
from linattn.models.forward import Precision
from linattn.models.network import Network
from linattn.models.tracer import Controls, Site, Tracer, empty_array
from linattn.operators.attention.calls import CachedCall
from linattn.operators.base import Spec
from linattn.operators.call import Call
from linattn.operators.choices import MOST_DRAFTS, Choice, Doubt
from linattn.operators.recurrent.call import RecurrentCall
from linattn.recent import Recent
from linattn.runtime.buffers import Buffer
from linattn.runtime.device import Device

MOST_DRAWS = MOST_VERDICTS  # in a pass
MOST_DRAFT_ROWS = 64  # of a predictor's logits
_TRACES = 64
_GPU_ROWS, _CPU_ROWS = 2048, 384  # of a pass, which bounds the scratch
_EXACT_ROWS = 8  # a longer pass is padded
_LOGITS_BYTES = 2**26  # that go to the host at once
_SCORED_BYTES = 2**28  # of logits that exist at once while a text is scored


def draft_place(depth: int) -> int:
    """Where the drafts of a depth start in `Decoder.last_tokens`."""
    return 2 * MOST_DRAWS + depth * MOST_DRAFT_ROWS


class PassInput(NamedTuple):
    sequence: int  # its id in the table
    tokens: Sequence[int]
    logit_rows: int = 0  # how many of its last tokens get logits
    # Further tokens, by their places in `Decoder.last_tokens`, so that a pass need not wait for the host.
    pending: Sequence[int] = ()
    # Drafts at the end of the sequence, which its length counts, though the device may have rejected some.
    doubt: Doubt | None = None

    @property
    def size(self) -> int:
        return len(self.tokens) + len(self.pending)


class PassRows(NamedTuple):
    """The inputs' tokens, end to end."""

    padded: int  # their number, rounded up to that of a trace
    padded_logits: int  # the same, of the rows that get logits
    controls: dict[str, list[int]]
    choices: dict[str, list[Choice]]
    sequences: list[int]
    sizes: tuple[int, ...]
    first_logit_rows: list[int]


class PassOutput(NamedTuple):
    """Arrays that hold until the model's next pass. They may have more rows than were asked for."""

    logits: Array | None
    first_logit_rows: list[int]  # for each input
    hidden: Array | None  # the residual stream after the last layer, for the inputs' tokens end to end


class Trace(NamedTuple):
    capture: Capture
    controls: Controls
    sites: list[tuple[Site, tuple[int, ...]]]  # each with the layers that it serves
    logits: Array | None
    hidden: Array | None

    @classmethod
    def of(
        cls, tracer: Tracer, controls: Controls, logits: Array | None = None, hidden: Array | None = None
    ) -> Trace:
        sites = [(site, tuple(layers)) for site, layers in tracer.sites.items()]
        return cls(tracer.capture(), controls, sites, logits, hidden)


class _Scoring(NamedTuple):
    capture: Capture
    controls: Controls
    logprobs: Array


class Decoder:
    """Hold the runtime's lock."""

    def __init__(self, network: Network, device: Device, precision: Precision) -> None:
        self.network = network
        self.device = device
        self.precision = precision
        self.most_rows = _GPU_ROWS if device.kind == "gpu" else _CPU_ROWS
        if network.caches and device.kind == "gpu":  # each pass of a prompt brings the experts across the bus
            self.most_rows *= 2
        # The sampler writes them: a pass's draws, the drafts accepted from each of those rows on, and then a
        # predictor's drafts of each depth.
        self.last_tokens = empty_array(device, (draft_place(MOST_DRAFTS),))
        self.accepted = self.last_tokens[MOST_DRAWS : 2 * MOST_DRAWS]
        self._outputs: dict[tuple[str, int], Array] = {}
        self._mixer_outputs: dict[tuple[np.dtype, int], Buffer] = {}
        self._traces: Recent[Trace] = Recent(_TRACES)
        self._scorings: Recent[_Scoring] = Recent(_TRACES)
        self._calls: Recent[Call] = Recent(256)

    def tracer(self) -> Tracer:
        return Tracer(self.device, self.precision)

    def output(self, name: str, rows: int, width: int) -> Array:
        """Memory that all passes of about this size share."""
        key = (name, power_of_two(rows))
        if key not in self._outputs:
            self._outputs[key] = empty_array(self.device, (key[1], width), dtypes.FLOAT32)
        return self._outputs[key]

    def _mixer_memory(self, output: Spec) -> Buffer:
        """Memory that holds nothing but zeros and mixers' results.

        A mixer does not write a pass's padding rows. In scratch those would hold any bits, and each later
        norm would take its slow path for rows whose squares overflow.
        """
        size = power_of_two(output.nbytes)
        if (output.dtype, size) not in self._mixer_outputs:
            buffer = self.device.runtime.pool.take(size)
            self.device.runtime.write(buffer, np.zeros(size, np.uint8))
            self._mixer_outputs[output.dtype, size] = buffer
        return self._mixer_outputs[output.dtype, size]

    def start_trace(
        self, rows: int, logit_rows: int, chooses: bool = False, **more: np.ndarray
    ) -> tuple[Tracer, Controls]:
        """A tracer that has put the pending tokens among a pass's ids, and the controls of that pass."""
        controls = Controls(
            self.device,
            choices=2 * min(rows, MOST_DRAWS) if chooses else 0,
            ids=np.zeros(rows, np.int32),
            positions=np.zeros(rows, np.int32),
            moves=np.full((min(rows, MOST_DRAWS), 2), -1, np.int32),
            picked=np.zeros(logit_rows, np.int32),
            **more,
        )
        tracer = self.tracer()
        if rows > _EXACT_ROWS:
            tracer.mixer_memory = self._mixer_memory
        if chooses:
            tracer.choose(controls, self.accepted)
        tracer.scatter(self.last_tokens, controls.arrays["moves"], controls.arrays["ids"])
        return tracer, controls

    def _new_trace(self, rows: int, logit_rows: int, keeps_hidden: bool, verifies: bool) -> Trace:
        network = self.network
        tracer, controls = self.start_trace(rows, logit_rows, chooses=verifies)
        given = controls.arrays
        hidden = tracer.evaluate(network.body, ids=given["ids"], positions=given["positions"])
        logits = kept = None
        if logit_rows:
            picked = tracer.pick(hidden, given["picked"]) if logit_rows < rows else hidden
            logits = tracer.evaluate(network.head, hidden=picked)
            logits = tracer.keep(logits, self.output("logits", logit_rows, network.vocabulary))
        if keeps_hidden:
            kept = tracer.keep(hidden, self.output("hidden", rows, network.width))
        return Trace.of(tracer, controls, logits, kept)

    def _trace(self, rows: int, logit_rows: int, keeps_hidden: bool = False, verifies: bool = False) -> Trace:
        key = (rows, logit_rows, keeps_hidden, verifies)
        return self._traces.get(key) or self._traces.put(key, self._new_trace(*key))

    def _call(self, site: Site, *form: Any) -> Call:
        """`form` has the other arguments of `Site.call`."""
        key = (site, *form)
        return self._calls.get(key) or self._calls.put(key, site.call(self.device, *form))

    @functools.cached_property
    def _sites(self) -> dict[int, Site]:
        """The call of each layer of a state, and then of a predictor's."""
        sites = list(self._trace(1, 1).sites)
        if self.network.predictor:
            tracer, controls = self.start_trace(1, 0)
            hidden = self.output("hidden", 1, self.network.width)
            tracer.evaluate(self.network.predictor.up_to_cache, **controls.arrays, hidden=hidden)
            sites += Trace.of(tracer, controls).sites
        return {layer: site for site, layers in sites for layer in layers}

    def formats(self, settings: Sequence[LayerSettings]) -> list[Format]:
        """What each layer of a state with these settings holds."""
        formats = []
        for layer, own in enumerate(settings):
            call = self._call(self._sites[layer], own, (1,), 0)
            assert isinstance(call, RecurrentCall | CachedCall)
            formats.append(call.format)
        return formats

    def table(self, layers: Sequence[Layer]) -> SequenceTable:
        """The table of a state's sequences. A layer beyond the model's own is its predictor's."""
        formats = self.formats([layer.settings for layer in layers])
        return SequenceTable(
            self.device, layers, formats, has_predictor=len(layers) > len(self.network.mixers)
        )

    def _rows(self, count: int, sequences: int) -> int:
        """Passes of similar sizes share a trace, whose further rows no mixer reads."""
        if count <= _EXACT_ROWS:
            return count
        if self.device.kind != "gpu":
            return round_up(count, 8)
        is_mixed = count > 64 and 1 < sequences < count
        return max(bucket_size(count), round_up(count, 128) if is_mixed else 0)

    def arrange(
        self, inputs: Sequence[PassInput], lengths: Sequence[int], shift: int = 0, always_picks: bool = False
    ) -> PassRows:
        """The rows of a pass, whose sequences have these lengths, by id. `shift` is added to positions."""
        ids: list[int] = []
        positions: list[int] = []
        moves: list[int] = []  # pairs of a place in `last_tokens` and a row
        picked: list[int] = []  # the rows that get logits
        doubtful: list[Choice] = []  # the positions that depend on the accepted drafts
        sizes, among_all, among_picked = [], [], []
        for sequence, tokens, logit_rows, pending, doubt in inputs:
            ids += tokens
            for place in pending:
                moves += (place, len(ids))
                ids.append(0)
            sizes.append(len(ids) - len(positions))
            positions += range(lengths[sequence] + shift, lengths[sequence] + shift + sizes[-1])
            if doubt:
                doubtful += [
                    doubt.choice(row, positions[row]) for row in range(len(ids) - sizes[-1], len(ids))
                ]
            among_all.append(len(ids) - logit_rows)
            among_picked.append(len(picked))
            picked += range(len(ids) - logit_rows, len(ids))
        count = self._rows(len(ids), len(inputs))
        logit_count = min(count, power_of_two(len(picked))) if picked else 0
        return PassRows(
            count,
            logit_count,
            controls={"ids": ids, "positions": positions, "moves": moves, "picked": picked},
            choices={"positions": doubtful},
            sequences=[each.sequence for each in inputs],
            sizes=tuple(sizes),
            first_logit_rows=among_all if logit_count == count and not always_picks else among_picked,
        )

    def take(
        self,
        trace: Trace,
        table: SequenceTable,
        rows: PassRows,
        doubts: Sequence[Doubt | None] | None = None,
        **more: Sequence[int],
    ) -> PassOutput:
        """Submits a trace for these rows, with `more` controls, and advances the layers that it serves.

        With `doubts`, one for each sequence, its tokens are tentative.
        """
        trace.controls.write(rows.choices, **rows.controls, **more)
        room = rows.padded if rows.padded > 1 else 0
        drafts = verdicts = None
        if doubts is not None:
            drafts = tuple([doubt.drafts if doubt else 0 for doubt in doubts])
            verdicts = Verdicts(self.accepted.buffer, [doubt.place if doubt else 0 for doubt in doubts])
        calls = [
            LayerCalls(
                kind, self._call(site, table.layers[kind.numbers[0]].settings, rows.sizes, room, drafts)
            )
            for site, layers in trace.sites
            for kind in table.by_kind(layers)
        ]
        table.advance(trace.capture, rows.sequences, calls, verdicts)
        return PassOutput(trace.logits, rows.first_logit_rows, trace.hidden)

    def forward(
        self,
        table: SequenceTable,
        inputs: Sequence[PassInput],
        keeps_hidden: bool = False,
        verifies: bool = False,
    ) -> PassOutput:
        """Advances each input's sequence by its tokens, in one pass. It does not wait for the device.

        Only a pass that `verifies` drafts takes inputs with a doubt. The first pending token of such an
        input is the one after all those drafts, and the device takes that after the last accepted instead.
        """
        refuse("a model takes its own steps, which cannot be recorded: call it outside record()")
        table.settle()
        table.catch_up([each.sequence for each in inputs if not verifies or each.size > MOST_TENTATIVE])
        rows = self.arrange(inputs, table.lengths)
        trace = self._trace(rows.padded, rows.padded_logits, keeps_hidden, verifies)
        if not verifies:
            return self.take(trace, table, rows)
        first_moves = itertools.accumulate((2 * len(each.pending) for each in inputs), initial=0)
        rows.choices["moves"] = [
            each.doubt.choice(word, each.pending[0])
            for each, word in zip(inputs, first_moves, strict=False)
            if each.doubt
        ]
        return self.take(trace, table, rows, [each.doubt for each in inputs])

    def _new_scoring(self, hidden: Array) -> _Scoring:
        rows, tracer = hidden.shape[0], self.tracer()
        controls = Controls(self.device, ids=np.zeros(rows, np.int32))
        logprobs = empty_array(self.device, (rows,), dtypes.FLOAT32)
        at_once = power_of_two(max(8, _SCORED_BYTES // (4 * self.network.vocabulary) + 1)) // 2
        for first in range(0, rows, at_once):
            part = slice(first, first + at_once)
            logits = tracer.evaluate(self.network.head, hidden=hidden[part])
            scores = tracer.run("logprobs", {"logits": logits, "ids": controls.arrays["ids"][part]})["out"]
            tracer.keep(scores, logprobs[part])
        return _Scoring(tracer.capture(), controls, logprobs)

    def score(self, hidden: Array, ids: Sequence[int]) -> Callable[[], np.ndarray]:
        """The log probability of an id after each row of a pass's `hidden`. The result waits for them."""
        scoring = self._scorings.fetch(hidden.shape[0], lambda: self._new_scoring(hidden))
        scoring.controls.write(ids=ids)
        step.commit(self.device.runtime, scoring.capture.bind(), ())
        read = self.device.runtime.read_later(scoring.logprobs.buffer, 4 * len(ids))
        return lambda: read().view(np.float32)

    def feed(self, table: SequenceTable, tokens: Sequence[int]) -> None:
        """Advances a table's first sequence."""
        for first in range(0, len(tokens), self.most_rows):
            self.forward(table, [PassInput(0, tokens[first : first + self.most_rows])])

    @property
    def logits_at_once(self) -> int:
        """The most tokens of a pass of `logits`."""
        return max(1, min(self.most_rows, _LOGITS_BYTES // (4 * self.network.vocabulary)))

    def logits(self, table: SequenceTable, tokens: Sequence[int]) -> np.ndarray:
        """Advances a table's first sequence, and returns every token's logits."""
        logits = np.empty((len(tokens), self.network.vocabulary), np.float32)
        for first in range(0, len(tokens), self.logits_at_once):
            part = slice(first, first + self.logits_at_once)
            output = self.forward(table, [PassInput(0, tokens[part], len(tokens[part]))])
            assert output.logits is not None
            self.device.runtime.read_into(output.logits.buffer, logits[part].reshape(-1).view(np.uint8))
        return logits
