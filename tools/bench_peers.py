#!/usr/bin/env python3
"""Times linattn and its peers in turn, and checks that they agree.

On a CPU the peers are onnxruntime (with onnx) and PyTorch (with transformers). On an NVIDIA GPU they
are flash-linear-attention and PyTorch's attention kernels. With --model they are llama.cpp and
transformers. docs/performance.md gives the method.

Exits with 1 if a contender failed or two disagreed.
"""

from __future__ import annotations

import datetime
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import click

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from peers.contender import cores
from peers.contest import Contest
from peers.options import UserPath
from peers.rows import rows

import linattn
from linattn.bench import catalogue
from linattn.cli.options import FiniteRange
from linattn.runtime.selection import find


def _devices(specs: tuple[str, ...]) -> list[Any]:
    """The named devices; or the best GPU of each API; or OpenCL on the CPU. None is opened here."""
    if specs:
        found = list(dict.fromkeys(map(find, specs)))
    else:
        apis = {info.backend for info in linattn.devices() if info.kind == "gpu"}
        found = [find(api) for api in ("opencl", "vulkan") if api in apis] or [find("opencl")]
    if len({info.kind for info in found}) > 1:
        raise linattn.InputError(
            "--backend names both a CPU and a GPU; their peers differ, so run them apart"
        )
    return found


def _lines(record: dict[str, Any]) -> str:
    figures = record["linattn"] | record["peers"]
    values = [
        f"{name} FAILED"
        if "failure" in figure
        else f"{name} {figure['value']:.4g}" + (f" ({figure['note']})" if figure.get("note") else "")
        for name, figure in figures.items()
    ]
    lines = [f"{record['name']}: {record['work']} [{record['unit']}]", "    " + " | ".join(values)]
    lines += [f"    NOISY {name}, {why}" for name, each in figures.items() for why in each.get("noise", ())]
    lines += [f"    {name}: {each['failure'][:300]}" for name, each in figures.items() if "failure" in each]
    return "\n".join(lines)


def _write(report: dict[str, Any], path: Path | None) -> None:
    if path is not None:
        partial = path.with_name(path.name + ".tmp")
        partial.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        partial.replace(path)


def _compare_models(options: dict[str, Any], devices: list[Any], report: dict[str, Any]) -> None:
    from peers import models

    report["kind"] = f"{devices[0].kind} models"
    for source in options["model"]:
        report["rows"].append(models.compare(os.path.expanduser(source), devices, options))
        _write(report, options["json"])
        click.echo(models.lines(report["rows"][-1]))
    sys.exit(any("failure" in each for row in report["rows"] for each in row["contenders"].values()))


@click.command(help=__doc__, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--backend", multiple=True, metavar="SPEC", help="Default: each API's GPU, else CPU OpenCL.")
@click.option("--row", multiple=True, metavar="NAME", help="Only this row; * matches any text.")
@click.option("--skip", multiple=True, metavar="NAME", help="Not this row; * matches any text.")
@click.option("--list", is_flag=True, help="List the rows and exit.")
@click.option("--json", type=UserPath(dir_okay=False), help="Rewritten after each row.")
@click.option("--seconds", type=FiniteRange(0, 60), help="Time spent on each turn of a contender.")
@click.option("--retune", is_flag=True, help="Tune flash-linear-attention for other head counts too.")
@click.option("--small", is_flag=True, help="Small sizes, to try the tool.")
@click.option("--model", multiple=True, metavar="SOURCE", help="Time this model; --row names its workloads.")
@click.option("--llama-bench", type=UserPath(exists=True, dir_okay=False), help="The peer for GGUF files.")
@click.option("--no-matrix-units", is_flag=True, help="For --model: neither side uses them.")
def main(**options: Any) -> None:
    start = time.monotonic()
    report: dict[str, Any] = {"date": datetime.date.today().isoformat(), "cores": cores()}
    report |= {"small": options["small"], "contenders": {}, "rows": []}
    try:
        devices = _devices(options["backend"])
        if options["model"]:
            return _compare_models(options, devices, report)
        gpu = devices[0].kind == "gpu"
        sizes = catalogue.SOFTWARE if options["small"] else catalogue.GPU if gpu else catalogue.CPU
        known = rows(sizes, gpu, options["retune"])
        skipped = catalogue.matching("--skip", options["skip"], known)
        names = catalogue.matching("--row", options["row"] or ["*"], known)
    except linattn.Error as error:
        raise click.UsageError(str(error)) from error
    chosen = [known[name] for name in names if name not in skipped]
    if options["list"]:
        click.echo("\n".join(f"{row.name:<28}{row.work}" for row in chosen))
        return

    seconds = options["seconds"] if options["seconds"] is not None else 0.08 if gpu else 0.2
    report["kind"] = devices[0].kind
    _write(report, options["json"])
    contest = Contest([info.spec for info in devices], chosen, gpu, seconds)
    try:
        report["contenders"] = contest.start()
        for name, about in report["contenders"].items():
            click.echo(f"{name}: {about.get('failure') or about['name'] + ', ' + about['version']}")
        click.echo(f"ready after {time.monotonic() - start:.0f} s")
        for row in chosen:
            report["rows"].append(contest.run(row))
            _write(report, options["json"])
            click.echo(_lines(report["rows"][-1]))
    finally:
        contest.close()
    click.echo(f"done after {time.monotonic() - start:.0f} s")
    figures = [each for record in report["rows"] for each in (record["linattn"] | record["peers"]).values()]
    sys.exit(any("failure" in figure for figure in figures))


if __name__ == "__main__":
    main()
