"""Gives the sequences of a pass what the device has worked out for them: tokens, and prompts' scores."""

from __future__ import annotations

import math

import numpy as np

from linattn.engine.request import Request
from linattn.engine.sampler import Record
from linattn.engine.sequence import Sequence, Share
from linattn.errors import BackendError, Error


class Receiver:
    """`changed` collects the requests that have got a token or have ended."""

    def __init__(self, device_name: str, changed: dict[Request, None]) -> None:
        self._device_name = device_name
        self._changed = changed

    def finish(self, sequence: Sequence, reason: str, error: Error | None = None) -> None:
        sequence.request.finish(reason, error)
        self._changed[sequence.request] = None

    def add_scores(self, sequence: Sequence, own: Share, scores: np.ndarray) -> None:
        known = sequence.request.prompt_logprobs
        if known is None or sequence.is_finished:
            return
        end = min(own.start + own.size, sequence.prompt_length - 1)
        of_prompt = scores[own.first_row : own.first_row + max(0, end - own.start)]
        new = of_prompt[len(known) - own.start :].tolist()
        if any(map(math.isnan, new)):
            self._fail(sequence, "the prompt")
        else:
            known += new

    def add_tokens(self, sequence: Sequence, record: Record, rows: range) -> None:
        """Those that were drawn in these rows, until the answer ends."""
        count = sequence.options.logprobs
        for row in rows:
            token = record.tokens[row]
            if token < 0 and sequence.guide and sequence.guide.error:
                return self.finish(sequence, "error", sequence.guide.error)
            if token < 0:
                return self._fail(sequence, f"token {sequence.generated + 1}")
            if not sequence.is_finished:
                self._changed[sequence.request] = None
            sequence.append(token, None if count is None else record.logprobs(row, count))
            if sequence.is_finished:
                return

    def _fail(self, sequence: Sequence, what: str) -> None:
        message = (
            f"the logits of {what} are not finite on {self._device_name}: unless the options ban "
            "every token, the weights or the driver are at fault, and `linattn-check --model` tells which"
        )
        sequence.is_spoilt = True
        self.finish(sequence, "error", BackendError(message))
