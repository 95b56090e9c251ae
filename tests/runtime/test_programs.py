"""Programs, barriers, scratch memory, the pool and submissions, shown with the copy kernel."""

import dataclasses
from contextlib import closing

import numpy as np
import pytest

import linattn
from linattn.backends.numpy import NumpyDriver
from linattn.check.guards import GuardedRuntime
from linattn.dtypes import INT32
from linattn.errors import OutOfMemoryError
from linattn.operators.copy import COPY_WORDS, add_copy, add_row_copies, row_table
from linattn.runtime import stages
from linattn.runtime.buffers import Pool
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.program import Program
from linattn.runtime.runtime import Runtime

WORDS = 64


class WatchedDriver(NumpyDriver):
    """The host, with a record of what it was asked and a limit on its memory."""

    def __init__(self, room=2**30):
        self.room = room
        self.batches = []
        self.prepared = self.discarded = 0

    def allocate(self, nbytes):
        if nbytes > self.room:
            raise OutOfMemoryError("full")
        self.room -= nbytes
        return super().allocate(nbytes)

    def free(self, handle):
        self.room += handle.data.size
        super().free(handle)

    def prepare(self, dispatches):
        self.prepared += 1
        return dispatches

    def submit(self, batches, then=()):
        self.batches += batches
        super().submit(batches, then)

    def discard(self, batch):
        self.discarded += 1


@pytest.fixture
def watched():
    driver = WatchedDriver()
    return Device(linattn.device("numpy").info, Runtime(driver), driver.caps, {})


def copies(device, moves, work=0):
    """A program of moves such as "ab", which copies a to b, and its buffers' names. Digits are scratch."""
    graph = Graph(device)
    refs = {
        name: graph.scratch(INT32, WORDS) if name.isdigit() else graph.external(INT32, WORDS)
        for name in sorted(set(moves) - {" "})
    }
    for source, target in moves.split():
        graph.launch_items(
            COPY_WORDS, WORDS // 4, work, source=refs[source], target=refs[target], words=WORDS, RUN=4
        )
    return Program(graph), [name for name in refs if not name.isdigit()]


def launch(device, moves):
    """Runs moves on buffers that are each filled with their own letter. Returns the letters after."""
    runtime, (program, names) = device.runtime, moves
    buffers = {name: runtime.upload(np.full(WORDS, ord(name), INT32)) for name in names}
    runtime.run(program, list(buffers.values()))
    contents = {name: runtime.read(buffer, (WORDS,), INT32) for name, buffer in buffers.items()}
    return {name: "".join(map(chr, np.unique(words))) for name, words in contents.items()}


@pytest.mark.parametrize(
    ("moves", "barriers"),
    [
        pytest.param("ab cd", [False, False], id="independent"),
        pytest.param("ab ac", [False, False], id="read after read"),
        pytest.param("ab bc", [False, True], id="read after write"),
        pytest.param("ab ca", [False, True], id="write after read"),
        pytest.param("ab cb", [False, True], id="write after write"),
        pytest.param("ab cd be", [False, False, True], id="across a launch"),
        pytest.param("ab bc bd", [False, True, False], id="already waited for"),
    ],
)
def test_barriers_follow_from_the_declarations(watched, moves, barriers):
    launch(watched, copies(watched, moves))
    (batch,) = watched.runtime.driver.batches
    assert [dispatch.barrier for dispatch in batch] == barriers


def test_buffers_that_share_memory_are_ordered(watched):
    runtime, (program, _) = watched.runtime, copies(watched, "ab cd")
    x, y, z = (runtime.pool.take(4 * WORDS) for _ in range(3))
    runtime.run(program, [x, y, y, z])
    assert [dispatch.barrier for dispatch in runtime.driver.batches[0]] == [False, True]


@pytest.mark.parametrize(
    ("moves", "slots", "after"),
    [
        ("a0 01 12 23 3b", 2, {"a": "a", "b": "a"}),
        ("a0 b1 0b 1a", 2, {"a": "b", "b": "a"}),
        ("a0 b1 12 2a 0b", 3, {"a": "b", "b": "a"}),
        ("a0 0b c1 1a", 1, {"a": "c", "b": "a", "c": "c"}),
    ],
)
def test_scratch_is_shared_only_when_lifetimes_do_not_overlap(backend, moves, slots, after):
    made = copies(backend, moves)
    assert len(made[0].scratch_sizes) == slots
    assert launch(backend, made) == after


def test_independent_chains_share_their_barriers(watched):
    made = copies(watched, "a0 01 12 b3 34 45 2b 5a")
    assert launch(watched, made) == {"a": "b", "b": "a"}
    (batch,) = watched.runtime.driver.batches
    assert [dispatch.barrier for dispatch in batch[:7]] == [False, False, True, False, True, False, True]


def test_large_scratch_is_not_held_for_two_chains_at_once(watched, monkeypatch):
    monkeypatch.setattr(stages, "_LARGE_BYTES", WORDS)
    program, _ = copies(watched, "a0 01 12 b3 34 45 2b 5a")
    assert len(program.scratch_sizes) == 3


def test_reordered_launches_compute_what_they_would_in_order(watched):
    rng = np.random.default_rng(0)
    for _ in range(200):
        held, moves = {name: name for name in "abcd"}, []
        for _ in range(30):
            source = rng.choice(list(held))
            target = rng.choice([name for name in "abcd" + "0123456789" * 3 if name != source])
            held[target] = held[source]
            moves.append(source + target)
        after = launch(watched, copies(watched, " ".join(moves)))
        assert after == {name: held[name] for name in after}


def test_long_work_is_split_into_bounded_submissions(watched):
    device = watched.variant(max_work=100)
    assert launch(device, copies(device, "ab bc cd de ef", work=40)) == dict.fromkeys("abcdef", "a")
    assert [len(batch) for batch in device.runtime.driver.batches] == [2, 2, 1]


def test_split_submissions_stay_in_order(backend):
    device = backend.variant(max_work=1)
    before = device.runtime.submitted
    assert launch(device, copies(device, "a0 01 10 " + "01 10 " * 40 + "0b", work=1))["b"] == "a"
    assert device.runtime.submitted - before == 84


@pytest.mark.parametrize("groups", [7, 8, 23, 49])
def test_a_grid_past_the_limit_gets_a_second_axis(backend, groups, monkeypatch):
    grids, prepare = [], backend.runtime.driver.prepare
    monkeypatch.setattr(
        backend.runtime.driver,
        "prepare",
        lambda batch: grids.extend(x.groups for x in batch) or prepare(batch),
    )
    words = np.arange(groups * 128 * 4 - 3, dtype=INT32)
    with closing(GuardedRuntime(backend.variant(max_groups=7, features=frozenset()))) as runtime:
        graph = Graph(runtime.device)
        add_copy(graph, graph.external(INT32, words.size), graph.external(INT32, words.size))
        buffers = {"a": runtime.upload(words), "b": runtime.pool.take(words.nbytes)}
        runtime.run(Program(graph), [buffers["b"], buffers["a"]])
        np.testing.assert_array_equal(runtime.read(buffers["b"], words.shape, INT32), words)
        assert runtime.damage() is None
    assert max(grids[0]) <= 7


@pytest.mark.parametrize("start", [0, 1, 63, 64, 1001])
def test_slices_start_anywhere_and_outgrow_no_binding(backend, start):
    device = backend.variant(max_binding_bytes=2048, features=frozenset())
    words, runtime = np.arange(3000, dtype=INT32), backend.runtime
    graph = Graph(device)
    add_copy(
        graph,
        graph.external(INT32, 3000)[5:1505],
        graph.external(INT32, 3000)[start : start + 1500],
    )
    buffers = {"a": runtime.upload(words), "b": runtime.upload(-words)}
    runtime.run(Program(graph), [buffers["b"], buffers["a"]])
    expected = np.concatenate([-words[:5], words[start : start + 1500], -words[1505:]])
    np.testing.assert_array_equal(runtime.read(buffers["b"], (3000,), INT32), expected)
    assert len(graph.launches) > 1


@pytest.mark.parametrize(
    ("limit", "complaint"),
    [
        ({"max_group_size": 64}, "128 invocations in a group, where the device allows 64"),
        ({"max_push_bytes": 8}, "bytes of push constants, where the device allows 8"),
        ({"max_buffers": 1}, "3 buffers, where the device allows 1"),
    ],
)
def test_a_launch_past_a_limit_is_refused_by_name(watched, limit, complaint):
    graph = Graph(watched.variant(**limit))
    with pytest.raises(linattn.BackendError, match=f"copy_words.*{complaint}"):
        graph.launch(COPY_WORDS, 1, 128, items=1, words=1, RUN=4)


def test_a_program_is_recorded_once_whatever_its_table(watched):
    runtime, graph = watched.runtime, Graph(watched)
    add_row_copies(graph, graph.external(INT32, WORDS), None, graph.table(4), words=8)
    program, buffer = Program(graph), runtime.upload(np.ones(WORDS, INT32))
    for row in (3, 3, 5, 0):
        runtime.run(program, [buffer], row_table([(0, row)]))
    assert runtime.read(buffer, (8, 8), INT32).max(axis=1).tolist() == [0, 1, 1, 0, 1, 0, 1, 1]
    assert runtime.driver.prepared == len(runtime.pipelines) == 1


def test_recorded_batches_are_bounded(watched):
    watched.runtime.recorded.limit = 4
    for _ in range(10):
        launch(watched, copies(watched, "ab"))
    driver = watched.runtime.driver
    assert driver.prepared - driver.discarded == 4
    watched.trim()
    assert driver.prepared == driver.discarded


def test_the_pool_reuses_dropped_buffers_and_never_live_ones():
    pool = Pool(WatchedDriver())
    first, second = pool.take(1000), pool.take(1000)
    assert first.memory is not second.memory
    memory = first.memory
    del first
    assert pool.take(990).memory is memory
    assert pool.allocations == 2


def test_the_pool_keeps_little_idle_memory():
    pool = Pool(WatchedDriver())
    pool.idle_limit = 2**16
    for size in range(2**12, 2**16, 2**12):
        pool.take(size)
    assert pool.used_bytes() == 0
    assert 0 < pool.allocated_bytes <= 2**16
    pool.trim()
    assert pool.driver.room == 2**30


def test_the_pool_frees_idle_memory_before_it_gives_up():
    pool = Pool(WatchedDriver(room=2**20))
    pool.take(2**19 + 2**16)
    held = pool.take(2**19)
    with pytest.raises(OutOfMemoryError):
        pool.take(2**19 + 1)
    assert pool.used_bytes() == held.nbytes


def test_a_buffer_past_the_largest_allocation_is_refused():
    driver = WatchedDriver()
    driver.caps = dataclasses.replace(driver.caps, max_allocation_bytes=5000)
    assert Pool(driver).take(5000).memory.nbytes == 5000
    with pytest.raises(OutOfMemoryError, match=r"5001 bytes.*allows 5000"):
        Pool(driver).take(5001)


def test_device_times_name_each_launch(backend):
    with backend.runtime.profile() as profile:
        assert launch(backend, copies(backend, "ab bc"))["c"] == "a"
    assert [name for name, _ in profile.times] == ["copy_words"] * 2
    assert profile.seconds > 0
