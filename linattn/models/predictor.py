"""Runs a model's layer for multi-token prediction.

Its cache is the last layer of a sequence table. Entry p there comes from the model's hidden state at p and
the token at p + 1, so between drafts it is as long as the other layers, and is kept and rewound with them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from linattn import dtypes
from linattn.api.sequence_table import SequenceTable
from linattn.models.decoder import MOST_DRAFT_ROWS, Decoder, PassInput, PassOutput, PassRows, Trace
from linattn.models.network import PredictorGraphs
from linattn.models.tracer import empty_array
from linattn.operators.choices import Doubt
from linattn.recent import Recent

_TRACES = 64


class Predictor:
    """Hold the runtime's lock."""

    def __init__(self, decoder: Decoder, graphs: PredictorGraphs) -> None:
        self._decoder = decoder
        self._graphs = graphs
        shape = (MOST_DRAFT_ROWS, decoder.network.width)
        # The results behind a pass's logits. Each pass reads one of these, and writes the other.
        self._results = [empty_array(decoder.device, shape, dtypes.FLOAT32) for _ in range(2)]
        self._traces: Recent[Trace] = Recent(_TRACES)

    def _new_trace(self, rows: int, logit_rows: int, side: int | None, vocabulary: int) -> Trace:
        """It reads `_results[side]`, or with no side the model's hidden state."""
        decoder, graphs = self._decoder, self._graphs
        tracer, controls = decoder.start_trace(
            rows, logit_rows, chooses=logit_rows > 0, sources=np.zeros(rows, np.int32)
        )
        given = controls.arrays
        if side is None:
            stream = decoder.output("hidden", rows, decoder.network.width)[:rows]
            hidden = tracer.evaluate(graphs.norm, hidden=stream)
        else:
            hidden = tracer.pick(self._results[side], given["sources"])
        inputs = {"ids": given["ids"], "positions": given["positions"], "hidden": hidden}
        if not logit_rows:
            tracer.evaluate(graphs.up_to_cache, **inputs)
            return Trace.of(tracer, controls)
        results = tracer.evaluate(graphs.layer, **inputs)
        if side is None:
            results = tracer.pick(results, given["picked"])
        results = tracer.keep(results, self._results[0 if side is None else 1 - side])
        logits = tracer.evaluate(graphs.head_of(vocabulary), hidden=results)
        logits = tracer.keep(logits, decoder.output("logits", logit_rows, decoder.network.vocabulary))
        return Trace.of(tracer, controls, logits)

    def _trace(self, rows: PassRows, side: int | None, vocabulary: int) -> Trace:
        key = (rows.padded, rows.padded_logits, side, vocabulary if rows.padded_logits else 0)
        return self._traces.fetch(key, lambda: self._new_trace(*key))

    def follow(
        self,
        table: SequenceTable,
        inputs: Sequence[PassInput],
        doubts: Sequence[Doubt | None],
        vocabulary: int,
    ) -> PassOutput:
        """Follows a pass of the model that kept its hidden state. Each row has the token after that pass's.

        An input may have one row of logits, of the first `vocabulary` ids. It is that of the last token, or
        with a doubt that of the last one accepted. The call does not wait for the device.
        """
        table.settle()
        rows = self._decoder.arrange(inputs, table.predictor_lengths, shift=1, always_picks=True)
        rows.choices["picked"] = [
            doubt.choice(row, rows.controls["picked"][row])
            for each, doubt, row in zip(inputs, doubts, rows.first_logit_rows, strict=True)
            if doubt and each.logit_rows
        ]
        return self._decoder.take(self._trace(rows, None, vocabulary), table, rows)

    def deepen(
        self,
        table: SequenceTable,
        inputs: Sequence[PassInput],
        sources: Sequence[int],
        depth: int,
        vocabulary: int,
    ) -> PassOutput:
        """Each input has one token, drawn from the row `sources[i]` of its pass at the `depth` before."""
        table.settle()
        rows = self._decoder.arrange(inputs, table.predictor_lengths, shift=1)
        trace = self._trace(rows, (depth - 1) % 2, vocabulary)
        return self._decoder.take(trace, table, rows, [each.doubt for each in inputs], sources=sources)
