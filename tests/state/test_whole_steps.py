"""A step happens wholly or not at all: with a full disk, a refused call, a failing driver and Ctrl-C."""

import contextlib
import itertools
import resource
import signal
import sys

import hybrid
import machine
import numpy as np
import pytest

import linattn
from linattn.errors import HalfDoneError


@contextlib.contextmanager
def full_disk():
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("prompt", [60, 124])
def test_a_full_disk_in_a_replay_moves_no_state(backend, prompt, tmp_path):
    for steps in (4, 3):  # the first model has the kernels compiled, for which PoCL needs the disk
        spilling = linattn.KVCache(memory_limit=0, spill_dir=tmp_path)
        model, (tokens,) = hybrid.started(backend, prompt, **{"kv-spilled": spilling})
        step = hybrid.Decoder(model, backend, [7])
        for _ in range(steps):
            step([7])
    before = hybrid.contents(model)
    with full_disk(), pytest.raises(linattn.StateError, match="spill_dir"):
        step.recording.replay()
    assert hybrid.contents(model) == before
    hybrid.assert_outputs(step([8]), [[*tokens, 7, 7, 7, 7, 8]])


def test_a_mask_that_has_become_too_narrow_moves_no_state(backend):
    model, _ = hybrid.started(backend, 62, **{"kv-masked": linattn.KVCache()})
    step = hybrid.Decoder(model, backend, [7], {"kv-masked": {"mask": np.ones((1, 63), bool)}})
    before = hybrid.contents(model)
    with pytest.raises(linattn.InputError, match="mask"):
        step([9])
    assert hybrid.contents(model) == before


def test_a_recurrent_state_that_a_driver_left_half_done_says_so(monkeypatch):
    device = linattn.device("numpy")
    model, sequences = hybrid.started(device, 5)
    snapshot, step = model.snapshot(), hybrid.Decoder(model, device, [5])

    def fail(*_):
        raise HalfDoneError("the driver failed")

    with monkeypatch.context() as patch, pytest.raises(linattn.BackendError, match="the driver failed"):
        patch.setattr(device.runtime.driver, "submit", fail)
        step([6])
    assert model["kv"].lengths == (6,)
    for use in (model["delta"].arrays, step.recording.replay, lambda: model.rewind(1)):
        with pytest.raises(linattn.StateError, match="state was lost"):
            use()
    model.restore(snapshot)
    hybrid.assert_outputs(step([9]), [[*sequences[0], 9]])


def interrupted(action, moment):
    """Raises KeyboardInterrupt at the nth call or return within `action`, as a signal can."""
    events = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "return", "c_return") and next(events) == moment:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def moments(make, action, stride):
    """What `make` gave, after `action` on it was interrupted, for moments from its start to its end."""
    for moment in itertools.count(0, stride):
        made = make()
        if not interrupted(lambda made=made: action(*made), moment):
            assert moment > 5 * stride
            return
        yield made


EDITS = {
    "rewind": (lambda model: model.rewind([3, 1]), lambda a, b: [a[:-3], b[:-1]]),
    "select": (lambda model: model.select([1, 1]), lambda a, b: [b, b]),
    "extend": (lambda model: model.extend(model), lambda a, b: [a, b, a, b]),
}


@machine.without_kompute
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", EDITS)
def test_an_interrupted_edit_is_whole(backend, name):
    (model, sequences), (edit, edited) = hybrid.started(backend, 66, 4), EDITS[name]
    before, after = hybrid.contents(model), model.fork()
    edit(after)
    hybrid.assert_holds(after, edited(*sequences))
    outcomes = [hybrid.contents(fork) for (fork,) in moments(lambda: [model.fork()], edit, 7)]
    assert all(outcome in (before, hybrid.contents(after)) for outcome in outcomes)


@machine.without_kompute
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("limit", [None, 0])
def test_an_interrupted_replay_across_a_page_is_whole(backend, limit, tmp_path):
    limited = linattn.KVCache(memory_limit=limit, spill_dir=tmp_path)
    model, (tokens,) = hybrid.started(backend, 63, **{"kv-limited": limited})
    step = hybrid.Decoder(model, backend, [7])
    snapshot, before = model.snapshot(), hybrid.contents(model)
    step([8])
    hybrid.assert_holds(model, [[*tokens, 7, 8]])
    after = hybrid.contents(model)
    for _ in moments(
        lambda: model.restore(snapshot) or (), step.recording.replay, 7 if limit is None else 23
    ):
        assert hybrid.contents(model) in (before, after)


UNDER_A_TIMER = """
import faulthandler, random, signal, sys
import hybrid, numpy as np, linattn

device, armed = linattn.device(sys.argv[1]), False

def interrupt(*_):
    if armed:
        raise KeyboardInterrupt

def hit(action):
    global armed
    try:
        armed = True
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 4e-4))
        action()
    except KeyboardInterrupt:
        armed = False
        return True
    armed = False
    return False

signal.signal(signal.SIGALRM, interrupt)
faulthandler.dump_traceback_later(300, exit=True)
random.seed(0)
states = {
    "delta": linattn.RecurrentState(12),
    "kv": linattn.KVCache(),
    "kv-spilled": linattn.KVCache(memory_limit=16384, spill_dir=sys.argv[2]),
}
for name, state in states.items():
    op, kept, hits = hybrid.op_of(name), [0], 0
    hybrid.feed_layer(op, state, device, [[0]])
    for token in range(1, 400):
        given = {key: x[None] for key, x in hybrid.inputs(op, [token]).items()} | hybrid.weights(op)
        hits += hit(lambda: linattn.run(op, given, device, state=state, **hybrid.PARAMS[op]))
        kept += [token] * (state.lengths[0] - len(kept))
    assert hits > 5, name
    model = linattn.ModelState({name: state})
    hybrid.assert_holds(model, hybrid.extend(model, device, [kept], [range(1000, 1200)]))

rows = {"x": np.ones((1, 3, 2, 16), np.float32)}
linattn.run("l2_norm", rows, device)
assert sum(hit(lambda: linattn.run("l2_norm", rows, device)) for _ in range(1500)) > 5
assert np.allclose(linattn.run("l2_norm", rows, device)["out"], 0.25)
"""


def test_ctrl_c_from_a_timer_tears_no_state_and_loses_no_device(backend, tmp_path):
    done = machine.python("-c", UNDER_A_TIMER, backend.spec, tmp_path, cwd=machine.ROOT / "tests")
    assert done.returncode == 0, done.stderr
