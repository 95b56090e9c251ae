"""The process that loads a driver. It is given one job and answers with a stream of JSON lines."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from linattn import backends
from linattn.backends.base import DeviceInfo
from linattn.check import trial, variants
from linattn.check.case import Case
from linattn.check.supervisor import Selection
from linattn.errors import Error, InputError
from linattn.runtime.device import Device
from linattn.runtime.selection import device, find, model_device

Events = Iterator[dict[str, Any]]


def _facts(info: DeviceInfo) -> dict[str, str]:
    return {name: getattr(info, name) for name in ("spec", "backend", "name", "kind", "driver")}


def _capabilities(spec: str) -> dict[str, Any]:
    caps = device(spec).caps
    return dataclasses.asdict(caps) | {"features": sorted(caps.features)}


_QUESTIONS: dict[str, Callable[[str], Any]] = {
    "all": lambda backend: list(map(_facts, backends.discover(backend))),
    "named": lambda spec: [_facts(device(spec).info if spec == "auto" else find(spec))],
    "launch-bound": lambda spec: [_facts(model_device(spec, True).info if spec == "auto" else find(spec))],
    "capabilities": _capabilities,
}


def _ask(question: str, specs: list[str]) -> Events:
    for spec in specs:
        try:
            yield {"answer": _QUESTIONS[question](spec)}
        except Error as error:
            yield {"error": str(error)}


def _chosen(selection: Selection, opened: Device) -> list[tuple[Case, str]]:
    cases = selection.candidates()
    if not selection.cases:
        cases = [case for case in cases if selection.full or not case.full]
        return list(variants.schedule(cases, opened, selection.full))
    forms = variants.variants(opened)
    chosen = [(case, form) for case in cases for form in forms if trial.label(case, form) in selection.cases]
    if unknown := set(selection.cases) - {trial.label(*pair) for pair in chosen}:
        raise InputError(f"--case is {min(unknown)!r}; this device has no such case for the ops given")
    return chosen


def _check(spec: str, selection: dict[str, Any], skip: int) -> Events:
    yield {"capabilities": _capabilities(spec)}
    opened = device(spec)
    if selection["model"] is not None:
        from linattn.check.model import check_model

        def report(kind: str, value: Any) -> None:
            _answer({kind: dataclasses.asdict(value) if isinstance(value, trial.Result) else value})

        return check_model(selection["model"], selection["params"], opened, report)
    forms = variants.variants(opened)
    chosen = _chosen(Selection(**selection), opened)
    yield {"total": len(chosen)}
    for case, form in chosen[skip:]:
        result = trial.announce(case, form, forms[form])
        yield {"started": dataclasses.asdict(result)}
        yield {"result": dataclasses.asdict(trial.judge(result, case, forms[form]))}


@functools.cache
def _answers() -> TextIO:
    """Drivers print to standard output, so the answers get a descriptor of their own."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return answers


def _answer(event: dict[str, Any]) -> None:
    print(json.dumps(event), file=_answers())


def main() -> None:
    _answers()
    job = json.loads(sys.argv[1])
    tasks: dict[str, Any] = {"ask": _ask, "check": _check}
    try:
        for event in tasks[job.pop("task")](**job):
            _answer(event)
    except Error as error:
        _answer({"refused": str(error)})
    _answer({"done": True})
