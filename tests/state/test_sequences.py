"""Sequences that come and go, seeded states and window caches."""

import hybrid
import numpy as np
import pytest
from attention_support import append, assert_close, attend, draw, exact, tokens
from delta_data import layer_inputs, reference

import linattn


def launches(device, action):
    with device.runtime.profile() as profile:
        action()
    return [name for name, _ in profile.times]


def test_keeping_dropping_and_reordering_move_no_data(backend):
    model, (a, _, c) = hybrid.started(backend, 70, 3, 9)
    allocations = backend.runtime.pool.allocations
    assert not launches(backend, lambda: [model.select([2, 0, 1]), model.select([1, 0])])
    assert backend.runtime.pool.allocations == allocations
    hybrid.assert_holds(model, hybrid.extend(model, backend, [a, c], [[1], [2]]))


def test_rewinding_one_sequence_touches_no_other(backend):
    model, sequences = hybrid.started(backend, 20, 20, 20)
    held = model["delta"].layer.held
    marked = np.full_like(held.store.read("state", held.ledger.places[2]), 7)
    held.store.write("state", held.ledger.places[2], marked)  # a replay of its journal would undo this
    model.rewind([0, 5, 0])
    np.testing.assert_array_equal(model["delta"].arrays()["recurrent_state"][2], marked)
    hybrid.assert_holds(model.fork([0, 1]), [sequences[0], sequences[1][:15]])


def test_an_unused_state_takes_empty_sequences_and_then_shapes(backend, tmp_path):
    other, (a, b) = hybrid.started(backend, 70, 3)
    model = hybrid.new_model()
    model.extend(np.int64(3))
    model.select([0, 2])
    model.save(tmp_path / "state")
    model = linattn.load(tmp_path / "state", backend)
    assert model.lengths == (0, 0)
    with pytest.raises(linattn.StateError, match="sequences"):
        hybrid.feed(model, backend, [[1]])
    model.extend(other)
    hybrid.assert_holds(model, hybrid.extend(model, backend, [[], [], a, b], [[1], [2, 3], [4], []]))
    hybrid.assert_holds(other, [a, b])


def test_extend_refuses_what_does_not_fit_and_changes_nothing(api):
    model, sequences = hybrid.started(api, 5)
    wider = hybrid.started(api, 5)[0]
    wider["kv"].reset()
    append(api, wider["kv"], draw(0, 5))
    refused = [
        (hybrid.new_model(history=3), linattn.StateError, "other is.*'history': 3"),
        (model["kv"], linattn.StateError, "other is"),
        (hybrid.started("numpy", 5)[0], linattn.StateError, "other is on numpy"),
        (wider, linattn.StateError, "layer 'kv'.*other has Hkv=2"),
        (2**40, linattn.StateError, "the limit is"),
        *((other, linattn.InputError, "other is") for other in (-1, 1.0, True, None, [1])),
    ]
    for other, kind, message in refused:
        with pytest.raises(kind, match=message):
            model.extend(other)
    for indices in ([], [1], [-1]):
        with pytest.raises(linattn.StateError, match="indices is"):
            model.fork(indices)
    hybrid.assert_holds(model, sequences)


@pytest.mark.parametrize("limit", [None, 2**17])
def test_shared_pages_are_still_shared_after_save_and_load(backend, limit, tmp_path):
    cache = linattn.KVCache(memory_limit=limit)
    append(backend, cache, draw(0, 1030))
    cache.select([0] * 16)
    cache.rewind([0, 3, 500, *[0] * 13])
    append(backend, cache, draw(1, 28) | {"cu_seqlens": [0, 0, 0, *range(2, 30, 2)]})
    one = 1030 * 2 * 48 * 4
    cache.save(tmp_path / "cache")
    assert (tmp_path / "cache").stat().st_size < 1.3 * one
    before = backend.memory_bytes()
    loaded = linattn.load(tmp_path / "cache", backend)
    assert backend.memory_bytes() - before < 2.1 * one
    for each in (cache, loaded):
        append(backend, each, draw(2, 2, batch=16))
    assert hybrid.contents(loaded) == hybrid.contents(cache)


@pytest.mark.parametrize("history", [0, 8])
@pytest.mark.parametrize("given", ["initial_state conv_state", "initial_state", "conv_state"])
def test_an_unused_state_is_seeded(backend, history, given, tmp_path):
    inputs, params = layer_inputs(B=2, T=5)
    inputs = {name: x for name, x in inputs.items() if "state" not in name or name in given}
    expected, state = reference("linear_attention", inputs, **params), linattn.RecurrentState(history)
    out = linattn.run("linear_attention", inputs, backend, state=state, **params)["out"]
    assert_close(out, expected["out"])
    assert_close(state.arrays()["recurrent_state"], expected["final_state"])
    with pytest.raises(linattn.InputError, match="together with a state in use"):
        linattn.run("linear_attention", inputs, backend, state=state, **params)
    assert state.lengths == (5, 5)
    if history:
        state.save(tmp_path / "state")
        for each in (state, linattn.load(tmp_path / "state", backend)):
            each.rewind(5)
            for name, array in each.arrays().items():
                np.testing.assert_array_equal(array, inputs.get(name.replace("recurrent", "initial"), 0))


@pytest.mark.parametrize("limit", [None, 0])
def test_a_window_cache_equals_a_whole_one(backend, limit, tmp_path):
    inputs, cache, at = draw(3, 500, batch=2), linattn.KVCache(memory_limit=limit, window=70, history=9), 0
    whole = exact(inputs, window=70)
    for move in (200, -9, 1, 1, 62, 1, -4, -5, 9, 130, 0, -9, 30):
        if move > 0:
            assert_close(
                attend(backend, tokens(inputs, at, at + move), cache, window=70), whole[:, at : at + move]
            )
        elif move:
            cache.rewind(-move)
        else:
            cache.save(tmp_path / "cache")
            cache = linattn.load(tmp_path / "cache", backend)
        at += move
    assert cache.lengths == (at, at)
    keys = cache.arrays()["k"]
    assert not keys[:, : at - 79].any() and np.array_equal(keys[:, at - 79 :], inputs["k"][:, at - 79 : at])


def test_a_window_cache_frees_its_pages(backend):
    cache, step = linattn.KVCache(window=100), draw(4, 50)
    attend(backend, draw(5, 1, 20_000), cache, window=100)
    for _ in range(100):
        attend(backend, step, cache, window=80)
    used = backend.memory_bytes()
    assert cache.lengths == (25_000,)
    del cache
    assert 0 < used - backend.memory_bytes() <= 24 * 64 * 2 * 48 * 4


def test_a_window_cache_refuses_what_it_cannot_answer():
    cache = linattn.KVCache(window=10, history=4)
    attend("numpy", draw(6, 100), cache, window=10)
    cache.rewind(3)
    before = hybrid.contents(cache)
    for params in ({}, {"causal": True}, {"window": 11}):
        with pytest.raises(linattn.StateError, match="window=10"):
            attend("numpy", draw(7, 1), cache, **params)
    with pytest.raises(linattn.StateError, match="would see token"):
        attend("numpy", draw(7, 20, 1), cache, window=10)
    with pytest.raises(linattn.StateError, match="history=4"):
        cache.rewind(2)
    assert hybrid.contents(cache) == before
    for settings in ({"window": 0}, {"window": 2.0}, {"history": -1}, {"history": None}):
        with pytest.raises(linattn.InputError, match=f"{next(iter(settings))} is"):
            linattn.KVCache(**settings)
