"""Prints a report: as JSON, or as tables that are coloured on a terminal and plain in a pipe."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import json
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from linattn.check.supervisor import Report
from linattn.check.trial import Result

_VERDICTS = {"ok": ("ok", "green"), "mismatch": ("MISMATCH", "bold red"), "error": ("ERROR", "bold yellow")}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "system": platform.platform()}
    for package in ("linattn", "numpy", "pyopencl", "vulkan", "kp"):
        for found in importlib.metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    return versions


def as_json(report: Report) -> str:
    return json.dumps(
        {"ok": not report.exit_code, **dataclasses.asdict(report), "versions": _versions()}, indent=2
    )


def _console() -> Console:
    # A pipe has no width, and a wrapped line would hide from grep.
    return Console(width=None if sys.stdout.isatty() else 400, markup=False, highlight=False, soft_wrap=True)


def _title(device: dict[str, Any]) -> Text:
    return Text.assemble(
        (device["spec"], "bold"), f"  {device['name']}  ({device['kind']}; {device['driver']})"
    )


@contextmanager
def progress(device: dict[str, Any]) -> Iterator[Callable[[int, int], None]]:
    """A bar for one device, if there is a terminal to draw it on."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task(f"{device['spec']} {device['name']}", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}"


def print_results(device: dict[str, Any], results: list[Result]) -> None:
    console = _console()
    console.print(_title(device))
    table = Table("op", "case", "error", "tolerance", "result", box=box.SIMPLE_HEAD, show_edge=False)
    if not console.is_terminal:
        table.box = None
    for result in results:
        verdict = Text(*_VERDICTS[result.status])
        table.add_row(result.op, result.case, _figure(result.error), _figure(result.tolerance), verdict)
    if results:
        console.print(table)
    console.print()


def _print_problems(console: Console, report: Report) -> None:
    for problem in report.problems:
        console.print(Text.assemble(_VERDICTS["error"], f" {problem}"))


def print_summary(report: Report) -> None:
    console = _console()
    failed = [result for result in report.results if not result.ok]
    for result in failed:
        console.print(
            Text.assemble(_VERDICTS[result.status], f" {result.op} {result.case} on {result.device}")
        )
        facts = {"stage": result.stage, "what": result.message, "reproduce": result.command}
        for name, fact in facts.items():
            if fact:
                console.print(f"  {name + ':':<11}{fact}")
    _print_problems(console, report)
    agreeing = f"{len(report.results) - len(failed)} of {len(report.results)} cases agree with the reference"
    console.print(agreeing, style="bold red" if report.exit_code else "bold green")


def _capabilities(caps: dict[str, Any]) -> dict[str, Any]:
    tile = caps["matrix_tile"]
    return {
        "subgroup width": caps["subgroup_size"] or "not used",
        "matrix tile": f"{tile}x{tile}x{tile}" if tile else "not used",
        "CPU vector kernels": "yes" if "cpu" in caps["features"] else "no",
        "largest group": caps["max_group_size"],
        "shared memory": f"{caps['max_shared_bytes'] // 2**10} KiB",
        "largest binding": f"{caps['max_binding_bytes'] // 2**20} MiB",
        "largest array": f"{caps['max_allocation_bytes'] // 2**20} MiB",
    }


def print_devices(report: Report) -> None:
    console = _console()
    for device in report.devices:
        console.print(_title(device))
        if "capabilities" in device and device["backend"] != "numpy":
            for name, value in _capabilities(device["capabilities"]).items():
                console.print(f"  {name:<20}{value}")
    for backend, remedy in report.absent.items():
        console.print(Text.assemble((backend, "bold"), (f"  {remedy}", "dim")))
    _print_problems(console, report)
