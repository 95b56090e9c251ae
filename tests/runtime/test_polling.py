"""The brief wait for a CPU device, on a clock that only its yields advance."""

import pytest

from linattn.backends import polling


class Machine:
    def __init__(self):
        self.now, self.yields, self.yield_seconds = 0.0, 0, 1e-5

    def give_way(self):
        self.now += self.yield_seconds
        self.yields += 1


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(polling, "perf_counter", lambda: machine.now)
    monkeypatch.setattr(polling.os, "sched_yield", machine.give_way, raising=False)
    return machine


def test_polling_ends_with_the_work(machine):
    polling.Poller().poll(lambda: machine.yields < 3)
    assert machine.yields == 3


def test_long_work_is_polled_for_less_than_a_millisecond_each_time(machine):
    poller = polling.Poller()
    for _ in range(3):
        start = machine.now
        poller.poll(lambda: True)
        assert 0 < machine.now - start < 1e-3


def test_a_busy_machine_loses_little_time_and_an_idle_one_is_polled_again(machine):
    poller = polling.Poller()
    machine.yield_seconds = 4e-3
    for _ in range(10_000):
        poller.poll(lambda: True)
        machine.now += 2e-4
    assert machine.yields * machine.yield_seconds < 0.03 * machine.now

    machine.now, machine.yields, machine.yield_seconds = machine.now + 1, 0, 1e-5
    poller.poll(lambda: machine.yields < 3)
    assert machine.yields == 3


def test_a_system_that_cannot_yield_is_not_polled(machine, monkeypatch):
    monkeypatch.delattr(polling.os, "sched_yield")
    polling.Poller().poll(lambda: pytest.fail("it was polled"))
