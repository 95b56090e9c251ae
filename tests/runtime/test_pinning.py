"""PoCL's worker threads get a CPU each, and no other thread is moved."""

import json
import os
import threading
from types import SimpleNamespace

import machine
import pytest

import linattn
from linattn.backends import pinning

POCL = "Portable Computing Language"
MASKS = """
import json, os, sys
if sys.argv[1] == "pinned":
    os.environ.pop("POCL_AFFINITY", None)
import linattn
linattn.device("opencl")
masks = {int(name): sorted(os.sched_getaffinity(int(name))) for name in os.listdir("/proc/self/task")}
print(json.dumps([masks.pop(os.getpid()), list(masks.values())]))
"""


def described(units, platform=POCL):
    return SimpleNamespace(platform=SimpleNamespace(name=platform), max_compute_units=units)


@pytest.fixture
def moved(monkeypatch):
    """The masks that are set in a process which may use CPUs 4 and 6."""
    masks = {}
    monkeypatch.delenv("POCL_AFFINITY", raising=False)
    monkeypatch.setattr(pinning.os, "sched_getaffinity", lambda _: {6, 4}, raising=False)
    monkeypatch.setattr(pinning.os, "sched_setaffinity", masks.__setitem__, raising=False)
    return masks


def test_each_device_is_spread_over_the_cpus_of_the_process(moved):
    pinning.pin_workers([described(2), described(2)], {11, 12, 13, 14})
    assert moved == {11: {4}, 12: {6}, 13: {4}, 14: {6}}


@pytest.mark.parametrize(
    ("devices", "started"),
    [
        pytest.param([described(2)], set(), id="opened earlier"),
        pytest.param([described(2)], {11, 12, 13}, id="a stranger's thread"),
        pytest.param([described(1)], {11, 12}, id="fewer workers than CPUs"),
        pytest.param([described(2, "rusticl")], {11, 12}, id="another driver"),
        pytest.param([described(2), described(2, "rusticl")], {11, 12, 13, 14}, id="two drivers"),
    ],
)
def test_threads_in_doubt_stay_free(moved, devices, started):
    pinning.pin_workers(devices, started)
    assert not moved


def test_a_refusal_is_no_error(moved, monkeypatch):
    def refuse(thread, mask):
        moved[thread] = None
        raise PermissionError

    monkeypatch.setattr(pinning.os, "sched_setaffinity", refuse)
    pinning.pin_workers([described(2)], {11, 12})
    assert moved == {11: None, 12: None}


def test_a_python_thread_is_not_taken_for_a_worker():
    ended = threading.Event()
    thread = threading.Thread(target=ended.wait)
    thread.start()
    listed = pinning.native_threads()
    ended.set()
    thread.join()
    assert not listed & {thread.native_id, threading.get_native_id()}


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux pins threads")
@pytest.mark.parametrize("way", ["pinned", "free"])
def test_pocl_is_pinned_unless_the_user_has_chosen(way):
    machine.open_device("opencl")
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2 or any(POCL not in x.driver for x in linattn.devices() if x.backend == "opencl"):
        pytest.skip("it takes several CPUs, and PoCL as the only OpenCL driver")
    threads = {"POCL_MAX_PTHREAD_COUNT": str(len(cpus)), "POCL_CPU_MAX_CU_COUNT": str(len(cpus))}
    done = machine.python("-c", MASKS, way, env=threads | {"POCL_AFFINITY": "0"})
    assert done.returncode == 0, done.stderr
    main, others = json.loads(done.stdout)
    assert main == cpus
    narrowed = {tuple(mask) for mask in others if mask != cpus}
    assert narrowed == ({(cpu,) for cpu in cpus} if way == "pinned" else set())
