"""Whatever is done to a model's state, it equals a fresh run over the tokens that survive."""

import itertools

import hybrid
import machine
from hybrid import HISTORY
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from stateful import run_machine

import linattn

MOST = 5  # sequences
# Around the convolution's width, the history, and a chunk or page of 64.
COUNTS = st.sampled_from([1, 0, 2, 3, 7, HISTORY, HISTORY + 1, 30, 63, 65])
PER_SEQUENCE = st.lists(COUNTS, min_size=MOST, max_size=MOST)
MODES = st.sampled_from(["auto", "recurrent", "chunked"])
INDEX = st.integers(0, 11)


class Branch:
    """A state, its device, its sequences, and how far back each is sure to reach."""

    def __init__(self, model, device, sequences=(), reach=()):
        self.model, self.device, self.sequences, self.reach = model, device, list(sequences), list(reach)

    def copy(self, model, device=None):
        return Branch(model, device or self.device, self.sequences, self.reach)

    def chosen(self, model, rows):
        return Branch(
            model, self.device, [self.sequences[row] for row in rows], [self.reach[row] for row in rows]
        )


class Editing(RuleBasedStateMachine):
    def __init__(self, devices, folder):
        super().__init__()
        self.devices, self.folder = devices, folder
        self.tokens = itertools.count()
        spilling = linattn.KVCache(memory_limit=16384, spill_dir=folder)
        self.now = Branch(hybrid.new_model(**{"kv-spilled": spilling}), devices[0])
        self.others, self.snapshots = [], []

    def _append(self, counts, **how):
        now = self.now
        more = [list(itertools.islice(self.tokens, count)) for count in counts]
        now.sequences = hybrid.extend(now.model, now.device, now.sequences, more, **how)
        before = now.reach or [0] * len(counts)
        now.reach = [min(HISTORY, reach + count) for reach, count in zip(before, counts, strict=True)]

    @initialize(counts=st.lists(COUNTS, min_size=1, max_size=3))
    def prefill(self, counts):
        self._append(counts)

    @rule(count=COUNTS, mode=MODES)
    def append(self, count, mode="auto"):
        self._append([count] * len(self.now.sequences), mode=mode)

    @rule(counts=PER_SEQUENCE, mode=MODES)
    def append_packed(self, counts, mode):
        self._append(counts[: len(self.now.sequences)], packed=True, mode=mode)

    @rule(steps=st.integers(1, 2 * HISTORY), replays=st.booleans())
    def decode(self, steps, replays):
        decoder = None
        for _ in range(steps - 1):
            more = [[next(self.tokens)] for _ in self.now.sequences]
            if not replays:
                hybrid.feed(self.now.model, self.now.device, more)
            elif decoder is None:
                decoder = hybrid.Decoder(self.now.model, self.now.device, more)
            else:
                decoder(more)
            self.now.sequences = [old + new for old, new in zip(self.now.sequences, more, strict=True)]
            self.now.reach = [min(HISTORY, reach + 1) for reach in self.now.reach]
        self.append(1)

    def _rewind(self, n, counts):
        now = self.now
        try:
            now.model.rewind(n)
        except linattn.StateError:
            assert any(count > reach for count, reach in zip(counts, now.reach, strict=True))
            return
        assert all(count <= min(HISTORY, len(old)) for count, old in zip(counts, now.sequences, strict=True))
        now.sequences = [old[: len(old) - count] for count, old in zip(counts, now.sequences, strict=True)]
        now.reach = [max(0, reach - count) for count, reach in zip(counts, now.reach, strict=True)]

    @rule(n=st.integers(0, HISTORY + 2))
    def rewind(self, n):
        self._rewind(n, [n] * len(self.now.sequences))

    @rule(wanted=st.lists(st.integers(0, HISTORY), min_size=MOST, max_size=MOST))
    def rewind_each(self, wanted):
        counts = [min(pair) for pair in zip(wanted, self.now.reach, strict=False)]
        self._rewind(counts, counts)

    @rule()
    def snapshot(self):
        self.snapshots.append(self.now.copy(self.now.model.snapshot()))

    @precondition(lambda self: self.snapshots)
    @rule(index=INDEX)
    def restore(self, index):
        kept = self.snapshots[index % len(self.snapshots)]
        self.now.model.restore(kept.model)
        self.now = kept.copy(self.now.model)

    @rule()
    def fork(self):
        self.others.append(self.now.copy(self.now.model.fork()))

    @rule(picks=st.lists(INDEX, min_size=1, max_size=2))
    def fork_some(self, picks):
        rows = [pick % len(self.now.sequences) for pick in picks]
        self.others.append(self.now.chosen(self.now.model.fork(rows), rows))

    @precondition(lambda self: len(self.now.sequences) < MOST)
    @rule(count=st.integers(0, 2))
    def extend_with_empty(self, count):
        now, count = self.now, min(count, MOST - len(self.now.sequences))
        now.model.extend(count)
        now.sequences, now.reach = now.sequences + [[]] * count, now.reach + [0] * count

    @rule(index=INDEX)
    def extend_with_other(self, index):
        now = self.now
        fitting = [x for x in (*self.others, now) if len(x.sequences) + len(now.sequences) <= MOST]
        if fitting := [x for x in fitting if x.device is now.device]:
            other = fitting[index % len(fitting)]
            now.model.extend(other.model)
            now.sequences, now.reach = now.sequences + other.sequences, now.reach + other.reach

    @precondition(lambda self: self.others)
    @rule(index=INDEX)
    def switch(self, index):
        index %= len(self.others)
        self.now, self.others[index] = self.others[index], self.now

    @rule(picks=st.lists(INDEX, min_size=1, max_size=4))
    def select(self, picks):
        now = self.now
        rows = [pick % len(now.sequences) for pick in picks]
        now.model.select(rows)
        self.now = now.chosen(now.model, rows)

    @rule(index=INDEX)
    def save_and_load(self, index):
        device = self.devices[index % len(self.devices)]
        self.now.model.save(self.folder / "state.safetensors")
        self.others.append(self.now)
        self.now = self.now.copy(linattn.load(self.folder / "state.safetensors", device), device)

    @invariant()
    def equals_a_fresh_run(self):
        hybrid.assert_holds(self.now.model, self.now.sequences)

    def teardown(self):
        for branch in self.others:
            hybrid.assert_holds(branch.model, branch.sequences)


@machine.without_kompute
def test_any_edits_equal_a_fresh_run(backend, tmp_path):
    run_machine(lambda: Editing([backend], tmp_path), 12, 25)


def test_edits_continue_on_other_backends(tmp_path):
    devices = [machine.open_device(spec) for spec in ("opencl", "vulkan", "numpy")]
    run_machine(lambda: Editing(devices, tmp_path), 8, 25)
