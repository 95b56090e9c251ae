"""Compiling in several threads."""

import importlib
import threading

import machine
import pytest

import linattn
from linattn.backends import threads
from linattn.backends.base import Code


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(threads.os, "cpu_count", lambda: 3)


def test_items_run_at_the_same_time_and_keep_their_order():
    meeting = threading.Barrier(3, timeout=60)

    def doubled(item):
        meeting.wait()
        return 2 * item

    assert threads.side_by_side(doubled, range(6)) == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_a_failure_is_raised_once_every_thread_has_ended(kind):
    before, begun = threading.active_count(), []

    def fail(item):
        begun.append(item)
        raise kind

    with pytest.raises(kind):
        threads.side_by_side(fail, range(100))
    assert len(begun) <= 3 and threading.active_count() == before


def test_a_process_that_may_start_no_thread_does_the_work_itself(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert threads.side_by_side(abs, [-1, -2, -3]) == [1, 2, 3]


@pytest.mark.filterwarnings("ignore")
def test_opencl_programs_are_built_in_threads_as_for_a_gpu():
    queue = machine.open_device("opencl").runtime.driver.queue
    compiled = importlib.import_module("linattn.backends.opencl_launch").compiled
    codes = [Code(name, f"__kernel void {name}() {{}}", (), 1, 0, 0, False) for name in ("one", "two")]
    assert [each.kernel.function_name for each in compiled(queue, codes, in_threads=True)] == ["one", "two"]
    with pytest.raises(linattn.BackendError, match="compiling two"):
        compiled(queue, [codes[0], codes[1]._replace(body="no such syntax")], in_threads=True)
