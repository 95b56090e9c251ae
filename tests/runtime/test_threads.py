"""Compiling in several threads."""

import threading

import pytest

from linattn.backends.vulkan import threads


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
