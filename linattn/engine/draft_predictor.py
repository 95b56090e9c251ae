"""Drafts with the model's own layer for multi-token prediction.

The layer follows every pass of the model, and drafts after the last token that the device has accepted. Its
drafts stay on the device, from where the next pass takes them. So a whole round can be queued before the host
has read the last one.
"""

from __future__ import annotations

from collections import abc
from dataclasses import dataclass

from linattn.engine.cache import SequenceCache
from linattn.engine.drafts import Drafter, DrawnDrafts, Place
from linattn.engine.sampler import Record, Sampler
from linattn.engine.sequence import Sequence, Share
from linattn.models.decoder import PassInput, draft_place
from linattn.models.predictor import Predictor
from linattn.operators.choices import MOST_DRAFTS

_MOST_ROWS = 16  # of a pass that verifies; more cost so much that drafts do not pay
_ROUND_COST = 1.15  # in decode steps, as are the next two
_DRAFT_COST, _RARE_DRAFT_COST = 0.17, 0.25  # among the commonest tokens, and among all
_MEMORY = 0.95  # by which each round discounts the earlier ones
_PAUSES = (16, 64, 256)  # in tokens
_RECENT = 128  # tokens that decide whether the commonest quarter of the vocabulary will do
_MOST_RARE = 1 / 16


@dataclass
class _Acceptance:
    """How often a draft was right when those before it were. It starts at three in four."""

    right: float = 1.5
    tried: float = 2.0
    pauses: int = 0  # in a row
    resumes: int = 0  # at this length
    draft_cost: float = _DRAFT_COST

    def speed(self, drafts: int) -> float:
        """The expected tokens in the time of a decode step."""
        tokens = sum((self.right / self.tried) ** depth for depth in range(drafts + 1))
        return tokens / (_ROUND_COST + self.draft_cost * drafts)

    @property
    def best(self) -> int:
        return max(range(1, MOST_DRAFTS + 1), key=self.speed)

    @property
    def pays(self) -> bool:
        return self.speed(self.best) > 1


@dataclass
class _FirstDrafts:
    """What was drawn after a pass. They hold while the sampler `holds` the pass's own record."""

    after: Record
    record: Record
    vocabulary: int
    rows: dict[Sequence, int]
    shares: abc.Mapping[Sequence, Share]  # of that pass

    def unread(self, sequence: Sequence) -> Share | None:
        """A sequence's share, unless it has received those tokens."""
        own = self.shares[sequence]
        return own if len(sequence.tokens) == own.start + own.size else None


class PredictorDrafts(Drafter):
    needs_hidden = True

    def __init__(self, predictor: Predictor, sampler: Sampler, cache: SequenceCache, vocabulary: int) -> None:
        self._predictor = predictor
        self._sampler = sampler
        self._cache = cache
        self._vocabulary = vocabulary
        self._acceptances: dict[Sequence, _Acceptance] = {}
        self._first: _FirstDrafts | None = None

    def _acceptance(self, sequence: Sequence) -> _Acceptance:
        return self._acceptances.setdefault(sequence, _Acceptance())

    def spare_rows(self, sequences: int) -> int:
        return _MOST_ROWS - sequences if 2 * sequences <= _MOST_ROWS else 0

    def wants(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) >= self._acceptance(sequence).resumes

    def runs_ahead(self, shares: abc.Mapping[Sequence, Share]) -> bool:
        """Not past a round that only finds out whether drafts pay."""
        return all(self._acceptance(sequence).pays for sequence, own in shares.items() if own.drafts)

    def most(self, sequence: Sequence) -> int:
        return self._acceptance(sequence).best

    def note(self, sequence: Sequence, proposed: int, accepted: int) -> None:
        own = self._acceptance(sequence)
        own.right = _MEMORY * own.right + accepted
        own.tried = _MEMORY * own.tried + min(proposed, accepted + 1)
        if own.pays:
            own.pauses = 0
        elif not accepted:
            own.resumes = len(sequence.tokens) + _PAUSES[min(own.pauses, len(_PAUSES) - 1)]
            own.pauses += 1
            own.right, own.tried = 0.25, 1  # so that one more round settles it

    def _draft_vocabulary(self, sequences: abc.Iterable[Sequence]) -> int:
        """A draft's cost is mostly the output matrix, and a tokenizer numbers common tokens first."""
        common = max(1, self._vocabulary // 4)
        for sequence in sequences:
            recent = sequence.tokens[-_RECENT:]
            if sum(token >= common for token in recent) > _MOST_RARE * len(recent):
                return self._vocabulary
        return common

    def follow(
        self, shares: abc.Mapping[Sequence, Share], record: Record | None, drafting: abc.Sequence[Sequence]
    ) -> None:
        inputs = []
        for sequence, own in shares.items():
            drawn = range(0) if own.logit_row is None else range(own.logit_row, own.logit_row + own.draws)
            known = own.size + len(own.drafts) - len(drawn)
            tokens = sequence.tokens[own.start + 1 : own.start + 1 + known].tolist()
            tokens += [0] * (known - len(tokens))  # nothing follows a sequence that has ended
            logit_rows = int(sequence in drafting)
            inputs.append(PassInput(self._cache.id(sequence), tokens, logit_rows, pending=drawn))
        vocabulary = self._draft_vocabulary(drafting)
        for sequence in drafting:
            is_whole = vocabulary == self._vocabulary
            self._acceptance(sequence).draft_cost = _RARE_DRAFT_COST if is_whole else _DRAFT_COST
        doubts = [own.doubt for own in shares.values()]
        output = self._predictor.follow(self._cache.table, inputs, doubts, vocabulary)
        self._first = None
        if output.logits is None or record is None:
            return
        rows = {x: row for x, row in zip(shares, output.first_logit_rows, strict=True) if x in drafting}
        draws = [sequence.draft_draw(row, 0, shares[sequence]) for sequence, row in rows.items()]
        drawn_first = self._sampler.draw(output.logits, draws, draft_place(0))
        self._first = _FirstDrafts(record, drawn_first, vocabulary, rows, shares)

    def _deepen(self, first: _FirstDrafts, last: dict[Sequence, Place], depth: int) -> dict[Sequence, Place]:
        """Draws the draft after each of these."""
        inputs = []
        for sequence, own in last.items():
            unread = first.unread(sequence)
            doubt = unread.doubt if unread else None
            inputs.append(
                PassInput(self._cache.id(sequence), (), logit_rows=1, pending=[own.place], doubt=doubt)
            )
        sources = [own.row for own in last.values()]
        output = self._predictor.deepen(self._cache.table, inputs, sources, depth, first.vocabulary)
        assert output.logits is not None
        rows = dict(zip(last, output.first_logit_rows, strict=True))
        draws = [sequence.draft_draw(row, depth, first.unread(sequence)) for sequence, row in rows.items()]
        record = self._sampler.draw(output.logits, draws, draft_place(depth))
        return {sequence: Place(record, row) for sequence, row in rows.items()}

    def propose(self, counts: dict[Sequence, int]) -> dict[Sequence, abc.Sequence[int]]:
        first = self._first
        if first is None or not self._sampler.holds(first.after):
            return {}
        places = {x: [Place(first.record, first.rows[x])] for x in counts if x in first.rows}
        for depth in range(1, MOST_DRAFTS):
            last = {sequence: own[-1] for sequence, own in places.items() if depth < counts[sequence]}
            if last:
                for sequence, place in self._deepen(first, last, depth).items():
                    places[sequence].append(place)
        # Those entries came from the layer's own results, and the model's hidden states will replace them.
        self._cache.table.rewind_predictor({self._cache.id(x): len(own) - 1 for x, own in places.items()})
        return {sequence: DrawnDrafts(own) for sequence, own in places.items()}

    def forget(self, sequence: Sequence) -> None:
        self._acceptances.pop(sequence, None)

    def clear(self) -> None:
        self._acceptances.clear()
        self._first = None
