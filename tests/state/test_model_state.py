"""ModelState, and what every state promises about mistakes, threads and memory."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import hybrid
import machine
import numpy as np
import pytest
from hybrid import HISTORY, assert_holds, contents, extend, started

import linattn
from linattn.errors import OutOfMemoryError


def test_a_snapshot_is_restored_any_number_of_times(backend):
    model, prompt = started(backend, 20)
    snapshot = model.snapshot()
    for first in (100, 200):
        sequences = prompt
        for token in range(first, first + 5):
            sequences = extend(model, backend, sequences, [[token]])
        model.restore(snapshot)
        assert_holds(model, extend(model, backend, prompt, [list(range(first + 10, first + 17))]))
        model.restore(snapshot)
        assert_holds(model, prompt)
    model.reset()
    assert_holds(model, [])
    model.restore(snapshot)
    assert_holds(model, prompt)


@machine.without_kompute
def test_rewinding_reaches_every_token_within_the_history(backend):
    model, (tokens,) = started(backend, 70)
    for token in range(100, 100 + HISTORY // 2):
        (tokens,) = extend(model, backend, [tokens], [[token]])
    for count in range(HISTORY + 1):
        fork = model.fork()
        fork.rewind(count)
        assert_holds(fork, extend(fork, backend, [tokens[: len(tokens) - count]], [[500, 501]]))
    assert_holds(model, [tokens])


@pytest.mark.parametrize("name", ["delta", "conv", "kv"])
def test_another_batch_size_or_device_is_refused(backend, name):
    model, sequences = started(backend, 5, 5)
    before = contents(model)
    with pytest.raises(linattn.StateError, match=r"\b2\b.*\b3\b|\b3\b.*\b2\b"):
        hybrid.feed_layer(hybrid.op_of(name), model[name], backend, [[1], [2], [3]])
    other = machine.open_device("opencl" if backend.backend == "numpy" else "numpy")
    with pytest.raises(linattn.StateError, match=f"{backend.spec}.*{other.spec}"):
        hybrid.feed_layer(hybrid.op_of(name), model[name], other, [[1], [2]])
    assert contents(model) == before
    extend(model, backend, sequences, [[1], [2]])


def test_another_head_count_is_refused(backend):
    model, sequences = started(backend, 5)
    before = contents(model)
    ones = lambda *shape: np.ones((1, 1, *shape), np.float32)  # noqa: E731
    delta = {"qkv": ones(48), "g": -ones(1), "beta": ones(1), "conv_weight": ones(48, 4)[0, 0]}
    with pytest.raises(linattn.StateError):
        linattn.run("linear_attention", delta, state=model["delta"], num_k_heads=1, head_k_dim=16)
    with pytest.raises(linattn.StateError):
        linattn.run("short_conv", {"bcx": ones(12), "conv_weight": ones(4, 3)[0, 0]}, state=model["conv"])
    with pytest.raises(linattn.StateError):
        linattn.run("attention", dict.fromkeys("qkv", ones(2, 16)), state=model["kv"])
    assert contents(model) == before
    extend(model, backend, sequences, [[1]])


def test_a_method_that_one_layer_refuses_changes_none(backend):
    model, sequences = started(backend, 30, 30, **{"delta-short": linattn.RecurrentState(2)})
    before = contents(model)
    with pytest.raises(linattn.StateError, match="delta-short"):
        model.rewind(3)
    with pytest.raises(linattn.StateError, match="snapshot"):
        model.restore(started(backend, 4, 4)[0].snapshot())
    with pytest.raises(linattn.StateError, match="snapshot"):
        model.restore(model["kv"].snapshot())
    for bad in (-1, [1], [1, 1, 1], [0, 31]):
        with pytest.raises(linattn.StateError):
            model.rewind(bad)
    for bad in ([], [2], [-1]):
        with pytest.raises(linattn.StateError, match="indices"):
            model.select(bad)
    for method, bad in ((model.rewind, 1.5), (model.rewind, True), (model.select, 0), (model.select, [0.0])):
        with pytest.raises(linattn.InputError):
            method(bad)
    assert contents(model) == before
    model["delta-short"].select([0])
    before = contents(model)
    with pytest.raises(linattn.StateError, match="delta-short"):
        model.select([1, 0])
    with pytest.raises(linattn.StateError, match="numbers of sequences"):
        _ = model.lengths
    assert contents(model) == before
    hybrid.feed_layer("attention", model["kv"], backend, [[1], [2]])
    assert model["kv"].lengths == tuple(len(tokens) + 1 for tokens in sequences)


def test_it_is_a_mapping_of_its_layers():
    first, second = linattn.RecurrentState(), linattn.KVCache()
    model = linattn.ModelState({0: first, "kv": second})
    assert model[0] is first and list(model.items()) == [(0, first), ("kv", second)]
    assert "kv" in model and 1 not in model and len(model) == 2
    assert model.lengths == () and model.arrays() == {0: {}, "kv": {}}
    assert model != model.fork() and list(model.fork()) == [0, "kv"]
    with pytest.raises(linattn.StateError, match=r"^there is no layer 'k'; the layers are \[0, 'kv'\]"):
        model["k"]
    hybrid.feed_layer("short_conv", first, "numpy", [[1, 2, 3]])
    assert model.lengths == (3,)
    hybrid.feed_layer("attention", second, "numpy", [[1, 2]])
    assert model.lengths == (2,)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_a_fork(duplicate):
    model, sequences = started("numpy", 9)
    whole, by_layer = duplicate(model), {name: duplicate(layer) for name, layer in model.items()}
    extend(model, "numpy", sequences, [[50]])
    assert_holds(whole, sequences)
    assert_holds(linattn.ModelState(by_layer), sequences)


def test_a_deep_copy_keeps_references_to_layers_and_pickle_is_refused():
    model, sequences = started("numpy", 9)
    layer, other, snapshot = copy.deepcopy((model["kv"], model, model.snapshot()))
    assert other["kv"] is layer is not model["kv"]
    other.reset()
    other.restore(snapshot)
    assert_holds(other, sequences)
    with pytest.raises(linattn.StateError, match=r"use save\(\)"):
        pickle.dumps(model)


@pytest.mark.parametrize("array", [np.array, lambda x: linattn.asarray(x, "numpy")])
def test_counts_and_indices_may_be_arrays(array):
    model, (first, second) = started("numpy", 9, 7)
    model.rewind(array(1))
    model.rewind(array([2, 0]))
    model.select(array([1, 0]))
    assert_holds(model, [second[:6], first[:6]])


def test_bad_layers_are_refused():
    state = linattn.KVCache()
    for layers, cause in [
        ([state], "list"),
        ({"a": state, "b": state}, "one state"),
        ({"a": np.zeros(3)}, "ndarray"),
        ({"a": linattn.ModelState({})}, "ModelState"),
        ({1.5: state}, "name"),
        ({1: state, "1": linattn.KVCache()}, "distinct"),
    ]:
        with pytest.raises(linattn.InputError, match=cause):
            linattn.ModelState(layers)


@machine.without_kompute
def test_forks_are_used_from_separate_threads(backend, tmp_path):
    model, prompt = started(backend, 70)

    def converse(number, fork):
        sequences = prompt
        for turn in range(8):
            first = 1000 * number + 10 * turn
            sequences = extend(fork, backend, sequences, [[first, first + 1, first + 2]])
            snapshot = fork.snapshot()
            extend(fork, backend, sequences, [[first + 3]])
            fork.restore(snapshot)
            fork.rewind(2)
            sequences = [sequences[0][:-2]]
        fork.save(tmp_path / f"{number}.safetensors")
        return sequences

    forks = [model.fork() for _ in range(4)]
    with ThreadPoolExecutor(len(forks)) as pool:
        results = list(pool.map(converse, range(1, 5), forks))
    for number, (fork, sequences) in enumerate(zip(forks, results, strict=True), 1):
        assert_holds(fork, sequences)
        assert_holds(linattn.load(tmp_path / f"{number}.safetensors", backend), sequences)
    assert_holds(model, prompt)


ACTIONS = {
    "delta": lambda model, device: hybrid.feed_layer(
        "linear_attention", model["delta"], device, [range(70)] * 2
    ),
    "conv": lambda model, device: hybrid.feed_layer("short_conv", model["conv"], device, [range(70)] * 2),
    "kv": lambda model, device: hybrid.feed_layer("attention", model["kv"], device, [range(70)] * 2),
    "fork": lambda model, _: model.fork(),
    "restore": lambda model, _: model.restore(model.snapshot()),
    "rewind": lambda model, _: model.rewind([3, 5]),
    "select": lambda model, _: model.select([1, 1, 0]),
}


@pytest.mark.parametrize("action", ACTIONS)
@machine.without_kompute
def test_running_out_of_memory_changes_nothing(backend, action, monkeypatch):
    """The device fills up at the first allocation, then at the second, until the action has enough."""
    driver = backend.runtime.driver
    allocate = driver.allocate

    def scarce(nbytes):
        if not room:
            raise OutOfMemoryError(f"no room for {nbytes} bytes")
        room.pop()
        return allocate(nbytes)

    model, sequences = started(backend, 30, 30)
    before = contents(model)
    for allowed in range(100):
        gc.collect()
        backend.trim()
        room = [None] * allowed
        try:
            with monkeypatch.context() as patch:
                patch.setattr(driver, "allocate", scarce)
                ACTIONS[action](model, backend)
            break
        except linattn.BackendError:
            assert contents(model) == before
            fork = model.fork()
            fork.rewind(HISTORY)
            assert_holds(fork, [tokens[:-HISTORY] for tokens in sequences])
    assert 0 < allowed < 99
    untroubled, _ = started(backend, 30, 30)
    ACTIONS[action](untroubled, backend)
    assert contents(model) == contents(untroubled)


def _held_bytes(device):
    device.trim()
    return device.runtime.pool.allocated_bytes


def test_dropped_states_free_their_memory(backend, tmp_path):
    gc.collect()
    empty = _held_bytes(backend)
    gc.disable()  # dropping the last reference must be enough
    try:
        model, sequences = started(backend, 70, 9)
        extend(model, backend, sequences, [[1], [2]])
        model.save(tmp_path / "state.safetensors")
        kept = [model.fork(), model.snapshot(), linattn.load(tmp_path / "state.safetensors", backend)]
        model.reset()
        while kept:
            assert _held_bytes(backend) > empty
            kept.pop()
        assert _held_bytes(backend) == empty
    finally:
        gc.enable()


def test_a_long_decode_allocates_nothing_more(backend):
    model = linattn.ModelState({"delta": linattn.RecurrentState(HISTORY), "conv": linattn.RecurrentState()})
    pool, counts = backend.runtime.pool, []
    for token in range(12 * HISTORY):
        hybrid.feed(model, backend, [[token]])
        counts.append(pool.allocations)
    assert counts[-1] == counts[6 * HISTORY]
    assert_holds(model, [range(12 * HISTORY)])
