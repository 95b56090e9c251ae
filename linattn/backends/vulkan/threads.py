"""Runs a driver's compiler on several cores at once. Its calls release the interpreter's lock."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 8  # since a compiler can take hundreds of megabytes for each


def side_by_side(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`function` of each item, in order. After a failure or an interrupt no further item is begun."""
    waiting = list(enumerate(items))[::-1]
    results: dict[int, Result] = {}
    failures: list[BaseException] = []

    def work() -> None:
        while not failures:
            try:
                index, item = waiting.pop()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except BaseException as failure:
                failures.append(failure)

    helpers = []
    try:
        for _ in range(min(len(items), os.cpu_count() or 1, _MOST_THREADS) - 1):
            helper = threading.Thread(target=work, name="linattn-compile")
            try:
                helper.start()
            except RuntimeError:  # the process may start no more threads, so this one does the rest
                break
            helpers.append(helper)
        work()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    try:
        if failures:
            raise failures[0]
    finally:
        failures.clear()  # or a traceback would keep this frame, and this frame the failure
    return [results[index] for index in range(len(items))]
