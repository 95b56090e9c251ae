"""A recording is one program, whatever happens to its states between replays."""

import gc
import sys

import hybrid
import machine
import numpy as np
import pytest

import linattn


def test_sequences_cross_pages_without_recording_again(backend, monkeypatch):
    model, sequences = hybrid.started(backend, *range(130, 190, 12), history=0)
    step = hybrid.Decoder(model, backend, [0] * 5)
    driver, prepared = backend.runtime.driver, []
    monkeypatch.setattr(driver, "prepare", lambda x, prepare=driver.prepare: prepared.append(1) or prepare(x))
    for token in range(1, 64):
        outputs = step([token] * 5)
    hybrid.assert_outputs(outputs, [[*tokens, *range(64)] for tokens in sequences])
    assert len(prepared) <= 8  # a few buckets, on both sides of the convolution state


def python_calls(action):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        action()
    finally:
        sys.setprofile(None)
    return len(calls)


def test_a_replay_runs_the_same_python_for_any_number_of_layers(api):
    def cost(copies):
        kinds = {"delta": linattn.RecurrentState, "kv": linattn.KVCache}
        more = {f"{name}-{n}": kind() for name, kind in kinds.items() for n in range(copies)}
        model, _ = hybrid.started(api, 1084, 1086, history=0, **more)
        replay = hybrid.Decoder(model, api, [0, 0]).recording.replay
        for _ in range(8):  # the caches grow here, which allocates for each
            replay()
        gc.collect()
        return sum(api.synchronize() or python_calls(replay) for _ in range(64))

    assert cost(8) <= 1.02 * cost(1)


def test_edits_between_replays_are_followed(backend):
    model, (a, b) = hybrid.started(backend, 62, 5)
    step = hybrid.Decoder(model, backend, [100, 200])
    model.select([1, 0])
    hybrid.assert_outputs(step([1, 2]), [[*b, 200, 1], [*a, 100, 2]])
    model.rewind([3, 0])
    hybrid.assert_outputs(step([3, 4]), [[*b[:-1], 3], [*a, 100, 2, 4]])
    model.select([1])
    with pytest.raises(linattn.StateError, match="sequences"):
        step([0, 0])
    model.extend(1)
    hybrid.assert_outputs(step([5, 6]), [[*a, 100, 2, 4, 5], [6]])
    model.reset()
    hybrid.assert_outputs(step([7, 8]), [[7], [8]])
    model["kv"].rewind(1)
    step([9, 10])
    assert (model["kv"].lengths, model["delta"].lengths) == ((1, 1), (2, 2))


def test_a_state_may_come_twice_and_beside_its_fork(backend):
    model, (tokens,) = hybrid.started(backend, 59)
    fork = model.fork()
    with linattn.record() as recording:
        for state, token in ((model, 1), (fork, 2), (model, 3)):
            hybrid.run_resident(state, backend, hybrid.resident(state, backend, [token]))
    for _ in range(6):
        recording.replay()
    hybrid.assert_holds(model, [tokens + [1, 3] * 7])
    hybrid.assert_holds(fork, [tokens + [2] * 7])


@pytest.mark.parametrize("method", ["rewind", "select", "extend", "restore", "reset"])
def test_an_edit_inside_a_recording_is_refused_by_name(method):
    model, sequences = hybrid.started("numpy", 5)
    arguments = {"rewind": [1], "select": [[0, 0]], "extend": [1], "restore": [model.snapshot()], "reset": []}
    with linattn.record(), pytest.raises(linattn.InputError, match=rf"{method}\(\) cannot be replayed"):
        getattr(model, method)(*arguments[method])
    hybrid.assert_holds(model, sequences)


def test_a_write_from_another_array_is_replayed(backend):
    x = linattn.asarray(np.float32([3, 4, 0, 0, 0, 0]).reshape(1, 1, 1, 6), backend)
    with linattn.record() as recording:
        x[..., 2:].write(linattn.run("l2_norm", {"x": x})["out"][..., :4])
    x.write(np.float32([0, 2, 0, 0, 0, 0]).reshape(x.shape))
    recording.replay()
    np.testing.assert_allclose(x.numpy().ravel(), [0, 2, 0, 1, 0, 0], atol=1e-6)


def test_a_write_from_another_device_is_refused_inside_a_recording(api):
    x, other = (linattn.asarray(np.ones(3, np.float32), device) for device in (api, "numpy"))
    with linattn.record(), pytest.raises(linattn.InputError, match=r"write\(\).*cannot be replayed"):
        x.write(other)


def test_a_replay_refuses_a_state_that_has_moved_to_another_device(api):
    model, _ = hybrid.started(api, 5)
    step = hybrid.Decoder(model, api, [5])
    model.reset()
    hybrid.feed(model, "numpy", [[1, 2]])
    with pytest.raises(linattn.StateError, match=f"state is on numpy.*{api.spec}"):
        step([6])
    hybrid.assert_holds(model, [[1, 2]])


@machine.without_kompute
def test_dropped_outputs_share_scratch_memory(backend):
    values = np.random.default_rng(0).normal(size=(1, 4096, 4, 16)).astype(np.float32)
    x = out = linattn.asarray(values, backend)
    backend.trim()
    before = backend.memory_bytes()
    with linattn.record() as recording:
        for _ in range(20):
            out = linattn.run("l2_norm", {"x": out[:, 1:]})["out"]
    x.write(-values)
    recording.replay()
    assert backend.memory_bytes() - before < 4 * values.nbytes
    np.testing.assert_allclose(
        out.numpy(), (-values / np.linalg.norm(values, axis=3)[..., None])[:, 20:], atol=1e-5
    )
