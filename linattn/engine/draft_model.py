"""Drafts with a smaller model, which has sequences and prefixes of its own. They catch up when needed."""

from __future__ import annotations

from collections import abc

from linattn.engine.cache import Admission
from linattn.engine.drafts import PacedDrafter
from linattn.engine.prefix_cache import PrefixCache
from linattn.engine.sampler import Draw, Record, Sampler
from linattn.engine.sequence import Sequence
from linattn.models.decoder import Decoder, PassInput
from linattn.operators.choices import MOST_DRAFTS

Drawn = dict[Sequence, tuple[Record, int]]  # each sequence's token, as a record and its row there


class DraftModel(PacedDrafter):
    """`vocabulary` is that of the model that verifies, which may be padded to another size."""

    def __init__(self, decoder: Decoder, sampler: Sampler, cache: PrefixCache, vocabulary: int) -> None:
        super().__init__()
        self._decoder = decoder
        self._sampler = sampler
        self._cache = cache
        self._vocabulary = vocabulary
        self._most_tokens = min(decoder.network.context, cache.budget.most_tokens)
        self._guessed: dict[Sequence, abc.Sequence[int]] = {}  # by running sequence: the drafts at its end

    def wants(self, sequence: Sequence) -> bool:
        return super().wants(sequence) and len(sequence.tokens) + MOST_DRAFTS < self._most_tokens

    def _take_back(self) -> None:
        """Rewinds the drafts that were not kept, and always leaves a token to draw after."""
        counts = {}
        for sequence, guessed in self._guessed.items():
            kept = sequence.tokens[self._cache.length(sequence) - len(guessed) : -1]
            right = 0
            while right < min(len(kept), len(guessed)) and kept[right] == guessed[right]:
                right += 1
            if right < len(guessed):
                counts[self._cache.id(sequence)] = len(guessed) - right
        self._guessed = dict.fromkeys(self._guessed, ())
        if counts:
            self._cache.table.rewind(counts)

    def _forward(self, inputs: dict[Sequence, PassInput], ahead: int) -> Drawn:
        """One pass, which draws the tokens that come `ahead` drafts after the sequences' own."""
        order = sorted(inputs, key=lambda sequence: inputs[sequence].size > 1)
        if not order or not self._cache.make_room({x: inputs[x].size for x in order}, has_drafts=ahead > 0):
            return {}
        output = self._decoder.forward(self._cache.table, [inputs[sequence] for sequence in order])
        rows = {x: row for x, row in zip(order, output.first_logit_rows, strict=True) if inputs[x].logit_rows}
        if output.logits is None:
            return {}
        # With the model's own random numbers, two models that agree also draw alike.
        draws = [Draw(row, x.options.sampling, x.generated + ahead) for x, row in rows.items()]
        record = self._sampler.draw(output.logits, draws)
        return {sequence: (record, row) for sequence, row in rows.items()}

    def _catch_up(self, sequences: abc.Sequence[Sequence]) -> Drawn:
        """One pass, which draws the first draft of each sequence that it brings level."""
        cache, known = self._cache, self._decoder.network.vocabulary
        spare = self._decoder.most_rows - len(sequences)
        inputs = {}
        cache.take_checkpoints()
        for sequence in sequences:
            if sequence not in self._guessed:
                if cache.admit(sequence, len(sequences)) is not Admission.RUNS:
                    continue
                self._guessed[sequence] = ()
            start = cache.length(sequence)
            count = min(cache.next_count(sequence), 1 + spare)
            spare -= count - 1
            tokens = [token if token < known else 0 for token in sequence.tokens[start : start + count]]
            is_level = start + count == len(sequence.tokens)
            inputs[sequence] = PassInput(cache.id(sequence), tokens, logit_rows=int(is_level))
        return self._forward(inputs, ahead=0)

    def propose(self, counts: dict[Sequence, int]) -> dict[Sequence, abc.Sequence[int]]:
        with self._decoder.device.runtime.lock:
            self._take_back()
            last = self._catch_up(list(counts))
            drawn = {sequence: [token] for sequence, token in last.items()}
            for ahead in range(1, MOST_DRAFTS):
                inputs = {
                    sequence: PassInput(self._cache.id(sequence), (), logit_rows=1, pending=[row])
                    for sequence, (_, row) in last.items()
                    if ahead < counts[sequence] and (ahead > 1 or self._cache.can_rewind(sequence))
                }
                last = self._forward(inputs, ahead)
                for sequence, token in last.items():
                    drawn[sequence].append(token)
            drafts: dict[Sequence, abc.Sequence[int]] = {}
            for sequence, own in drawn.items():
                tokens = [record.tokens[row] for record, row in own]
                self._guessed[sequence] = tokens[:-1]
                if min(tokens) < 0:
                    sequence.may_draft = False
                elif usable := self._usable(tokens):
                    drafts[sequence] = usable
            return drafts

    def _usable(self, tokens: list[int]) -> list[int]:
        """Those before the first that the verifying model does not have."""
        return tokens[: next((index for index, x in enumerate(tokens) if x >= self._vocabulary), len(tokens))]

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        if sequence in self._guessed:
            with self._decoder.device.runtime.lock:
                self._take_back()
                del self._guessed[sequence]
                self._cache.release(sequence, keeps=sequence.may_draft)

    def clear(self) -> None:
        super().clear()
        self._guessed = {}
        self._cache.clear()
