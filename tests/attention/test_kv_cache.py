"""`KVCache`: growing, branching, rewinding, failing and freeing."""

import concurrent.futures
import gc

import numpy as np
import pytest
from attention_support import append, assert_close, attend, check_cached, draw, exact, tokens
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from stateful import run_machine

import linattn
from linattn.errors import OutOfMemoryError
from linattn.memory.pages import numbers


def holds(cache, inputs):
    held = cache.arrays()
    return all(np.array_equal(held[name], inputs[name]) for name in "kv")


def filled(device, inputs, **settings):
    cache = linattn.KVCache(**settings)
    append(device, cache, inputs)
    return cache


def test_decode_across_pages_and_segments_equals_one_call(device):
    inputs, cache = draw(0, 135, batch=2), linattn.KVCache()
    parts = [attend(device, tokens(inputs, 0, 60), cache, causal=True)]
    parts += [attend(device, tokens(inputs, t, t + 1), cache, causal=True) for t in range(60, 135)]
    assert_close(np.concatenate(parts, axis=1), exact(inputs, causal=True))
    assert cache.lengths == (135, 135) and holds(cache, inputs)


def test_queries_alone_read_the_cache(backend):
    cache = filled(backend, draw(1, 70))
    check_cached(backend, draw(2, 3, 0), cache, causal=True)
    assert cache.lengths == (70,)


def test_a_replayed_decode_sees_every_key(device):
    inputs, cache = draw(3, 132), linattn.KVCache()
    append(device, cache, tokens(inputs, 0, 60))
    step = {name: linattn.asarray(x, device) for name, x in tokens(inputs, 60, 61).items()}
    with linattn.record() as recording:
        out = attend(device, step, cache, window=100)
    parts = [out.numpy()]
    for t in range(61, 132):
        for name, x in tokens(inputs, t, t + 1).items():
            step[name].write(x)
        recording.replay()
        parts.append(out.numpy())
    assert_close(np.concatenate(parts, axis=1), exact(inputs, window=100)[:, 60:])


def test_a_step_that_ran_and_was_undone_is_not_counted(backend, monkeypatch):
    inputs, cache, submit = draw(3, 5), linattn.KVCache(), backend.runtime.submit

    def interrupted(commands, *_):
        submit(commands)
        raise KeyboardInterrupt

    for t in range(5):
        if t == 3:
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(backend.runtime, "submit", interrupted)
                attend(backend, draw(4, 1), cache)
        check_cached(backend, tokens(inputs, t, t + 1), cache)
    assert holds(cache, inputs)


def test_a_decode_step_allocates_and_records_nothing_and_no_length_compiles(api, monkeypatch):
    runtime, cache = api.runtime, filled(api, draw(4, 65))
    step = {name: linattn.asarray(x, api) for name, x in draw(5, 1).items()}
    for _ in range(3):
        attend(api, step, cache)
    allocations, pipelines = runtime.pool.allocations, len(runtime.pipelines)
    with monkeypatch.context() as patch:
        patch.setattr(runtime.driver, "prepare", None)
        for _ in range(50):
            attend(api, step, cache)
    assert runtime.pool.allocations == allocations
    for count in (7, 700, 3000):
        append(api, cache, draw(6, 0, count))
        attend(api, step, cache)
    assert len(runtime.pipelines) == pipelines


@pytest.mark.parametrize("queries", [1, 20])
def test_nan_in_rewound_slots_has_no_effect(device, queries):
    inputs = draw(7, 140, batch=2)
    for name in "kv":
        inputs[name][0, 30:], inputs[name][1, 70:] = np.nan, np.nan
    cache = filled(device, inputs)
    cache.rewind([110, 70])
    check_cached(device, draw(8, queries, batch=2), cache, causal=True)
    assert cache.lengths == (30 + queries, 70 + queries)
    assert not cache.arrays()["k"][0, 30 + queries :].any()


def test_a_full_mask_of_uneven_sequences_spans_the_longest(backend):
    cache = filled(backend, draw(9, 70, batch=2))
    cache.rewind([30, 0])
    inputs, mask = draw(10, 2, batch=2), np.random.default_rng(0).random((2, 1, 2, 72)) < 0.6
    out = attend(backend, inputs | {"mask": mask}, cache)
    exists = np.arange(72) < np.array(cache.lengths).reshape(2, 1, 1, 1)
    assert_close(out, exact(cache.arrays() | {"q": inputs["q"], "mask": mask & exists}))


def test_a_snapshot_gives_the_same_bits_each_time(device):
    inputs, other, cache = draw(11, 25), draw(12, 7), linattn.KVCache()
    attend(device, tokens(inputs, 0, 20), cache, causal=True)
    early = cache.snapshot()
    for t in range(20, 25):
        attend(device, tokens(inputs, t, t + 1), cache, causal=True)
    late, results = cache.snapshot(), []
    for _ in range(2):
        cache.restore(early)
        assert holds(cache, tokens(inputs, 0, 20))
        results.append(check_cached(device, other, cache, causal=True))
    assert np.array_equal(*results)
    cache.restore(late)
    assert holds(cache, inputs)


class Edits(RuleBasedStateMachine):
    """Caches beside plain lists of the tokens that each sequence should hold."""

    def __init__(self, device, memory_limit):
        super().__init__()
        self.device, self.seed = device, 0
        self.cache = filled(device, draw(0, 0, batch=2), memory_limit=memory_limit)
        self.rows, self.others, self.snapshots = [draw(0, 0)] * 2, [], []

    @rule(
        counts=st.lists(st.sampled_from([0, 1, 1, 2, 30, 64, 70]), min_size=3, max_size=3),
        times=st.integers(1, 3),
    )
    def attend(self, counts, times):
        offsets = np.cumsum([0, *counts[: len(self.rows)]])
        for _ in range(times):
            self.seed += 1
            inputs = draw(self.seed, offsets[-1])
            out = attend(self.device, inputs | {"cu_seqlens": offsets}, self.cache, causal=True)
            parts = [tokens(inputs, *offsets[row : row + 2]) for row in range(len(self.rows))]
            pairs = zip(self.rows, parts, strict=True)
            self.rows = [
                new | {name: np.hstack([old[name], new[name]]) for name in "kv"} for old, new in pairs
            ]
            assert_close(out, np.hstack([exact(row, causal=True) for row in self.rows]))

    @rule(data=st.data())
    def rewind(self, data):
        counts = [data.draw(st.integers(0, length)) for length in self.cache.lengths]
        self.cache.rewind(counts)
        self.rows = [tokens(row, 0, row["k"].shape[1] - n) for row, n in zip(self.rows, counts, strict=True)]

    @rule(picks=st.lists(st.integers(0, 5), min_size=1, max_size=3))
    def select(self, picks):
        indices = [pick % len(self.rows) for pick in picks]
        self.cache.select(indices)
        self.rows = [self.rows[index] for index in indices]

    @rule()
    def snapshot(self):
        self.snapshots.append((self.cache.snapshot(), self.rows))

    @precondition(lambda self: self.snapshots)
    @rule(pick=st.integers(0, 5))
    def restore(self, pick):
        snapshot, self.rows = self.snapshots[pick % len(self.snapshots)]
        self.cache.restore(snapshot)

    @rule()
    def fork(self):
        self.others = [*self.others[-1:], (self.cache.fork(), self.rows)]

    @precondition(lambda self: self.others)
    @rule()
    def switch(self):
        self.others.append((self.cache, self.rows))
        self.cache, self.rows = self.others.pop(0)

    @invariant()
    def every_cache_holds_its_own_tokens(self):
        for cache, rows in [(self.cache, self.rows), *self.others]:
            held = cache.arrays()
            assert cache.lengths == tuple(row["k"].shape[1] for row in rows)
            for index, (row, length) in enumerate(zip(rows, cache.lengths, strict=True)):
                assert all(np.array_equal(held[name][index, :length], row[name][0]) for name in "kv")


@pytest.mark.parametrize("memory_limit", [None, 0, 80_000])
def test_random_edits_equal_a_fresh_run(backend, memory_limit):
    run_machine(lambda: Edits(backend, memory_limit), 12 if backend.backend == "numpy" else 3, 15)


def test_a_fork_copies_only_the_page_that_it_appends_to(backend):
    cache = filled(backend, draw(13, 0, 1000))
    used, submitted = backend.memory_bytes(), backend.runtime.submitted
    fork = cache.fork()
    assert (backend.memory_bytes(), backend.runtime.submitted) == (used, submitted)
    append(backend, fork, draw(14, 1))
    ours, theirs = (numbers(*each.layer.held.ledger.pages).tolist() for each in (cache, fork))
    assert ours[:-1] == theirs[:-1] and ours[-1] != theirs[-1]


def test_dropped_caches_free_their_memory_at_once(backend):
    inputs = draw(15, 1, 2000)
    attend(backend, inputs, linattn.KVCache())
    gc.collect()
    gc.disable()
    try:
        before, cache = backend.memory_bytes(), linattn.KVCache()
        attend(backend, inputs, cache)
        snapshot = cache.snapshot()
        cache.reset()
        assert backend.memory_bytes() >= before + inputs["k"].nbytes + inputs["v"].nbytes
        del snapshot
        assert backend.memory_bytes() == before
    finally:
        gc.enable()


def test_running_out_of_memory_changes_nothing(backend, monkeypatch):
    inputs, more = draw(16, 100), draw(17, 200)
    cache, pool = filled(backend, inputs), backend.runtime.pool
    snapshot, take = cache.snapshot(), pool.take
    for allowed in range(100):
        left = iter(range(allowed))

        def limited(*arguments, left=left, **keywords):
            if next(left, None) is None:
                raise OutOfMemoryError("no memory")
            return take(*arguments, **keywords)

        monkeypatch.setattr(pool, "take", limited)
        try:
            out = attend(backend, more, cache, causal=True)
            break
        except OutOfMemoryError:
            assert holds(cache, inputs)
    assert allowed > 1
    assert_close(
        out, exact(more | {name: np.hstack([inputs[name], more[name]]) for name in "kv"}, causal=True)
    )
    cache.restore(snapshot)
    assert holds(cache, inputs)


def test_forks_on_separate_threads(backend):
    parent = filled(backend, draw(18, 60))

    def decode(seed):
        cache, inputs = parent.fork(), draw(seed, 10)
        for t in range(10):
            check_cached(backend, tokens(inputs, t, t + 1), cache)
        return all(np.array_equal(cache.arrays()[name][:, 60:], inputs[name]) for name in "kv")

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        assert all(threads.map(decode, range(3)))


@pytest.mark.parametrize(
    ("changes", "params", "error", "named"),
    [
        (draw(0, 2, batch=2), {}, linattn.StateError, "1 sequences"),
        (draw(0, 2, kv_heads=3), {}, linattn.StateError, "Hkv=2.*Hkv=3"),
        (draw(0, 2, dtype=np.float16), {}, linattn.StateError, "float32.*float16"),
        (draw(0, 2, heads=5), {}, linattn.InputError, "q has Hq=5"),
        (draw(0, 2, d=769), {}, linattn.InputError, "D=769"),
        ({"v": draw(0, 3)["v"]}, {}, linattn.InputError, "v has shape"),
        ({"mask": np.ones((2, 5), bool)}, {}, linattn.InputError, "mask has 5 columns; expected N=12.*Tk=2"),
        ({"mask": np.ones((3, 12), bool)}, {}, linattn.InputError, "mask has shape"),
        ({"mask": np.ones((1,) * 4 + (12,), bool)}, {}, linattn.InputError, "mask has shape"),
        ({"mask": True}, {}, linattn.InputError, "mask has shape"),
        ({"sinks": np.ones(2, np.float32)}, {}, linattn.InputError, "sinks has shape"),
        ({"cu_seqlens": [0, 3]}, {}, linattn.InputError, "cu_seqlens runs"),
        (draw(0, 1, 2) | {"cu_seqlens": [0, 2]}, {}, linattn.InputError, "Tq = Tk"),
        ({}, {"q_format": "int8"}, linattn.InputError, "q_format"),
        ({}, {"q_format": "fp8"}, linattn.InputError, "q_format"),
        ({}, {"window": 0}, linattn.InputError, "window"),
        ({}, {"softcap": -1.0}, linattn.InputError, "softcap"),
    ],
)
def test_bad_calls_are_refused_by_name_and_leave_the_cache(changes, params, error, named):
    inputs = draw(19, 10)
    cache = filled("numpy", inputs)
    with pytest.raises(error, match=named):
        attend("numpy", draw(0, 2) | changes, cache, **params)
    assert holds(cache, inputs)


def test_a_refused_first_call_fixes_no_shapes():
    cache = linattn.KVCache()
    with pytest.raises(linattn.InputError, match="mask"):
        attend("numpy", draw(0, 2) | {"mask": np.ones(5, bool)}, cache)
    assert cache.lengths == () and cache.arrays() == {}


def test_a_cache_stays_on_its_device(api):
    cache = filled(api, draw(20, 3))
    with pytest.raises(linattn.StateError, match="state is on"):
        attend("numpy", draw(20, 1), cache)
    cache.reset()
    check_cached("numpy", draw(20, 1, batch=2), cache)


@pytest.mark.parametrize(
    "given", [{"k_format": "int4"}, {"v_format": np.int8}, {"memory_limit": -1}, {"spill_dir": 3}], ids=str
)
def test_bad_settings_are_refused_by_name(given):
    with pytest.raises(linattn.InputError, match=next(iter(given))):
        linattn.KVCache(**given)
