"""The figures of docs/performance.json, and how a new report joins them.

They are rows, in lists by kind: "gpu layers", "cpu models", "gpu steps", "gpu engine" and so on. A row has
a `name`, a figure for each contender under `linattn` and `peers`, and the `run` that measured them all:
its `date`, its `contenders` and, if known, its `cores`. A figure has a `value` or a `failure`.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Records = dict[str, list[Row]]

_APIS = {"opencl": "OpenCL", "vulkan": "Vulkan", "kompute": "Kompute", "numpy": "NumPy"}
_FEWEST_IN_A_SWEEP = 10


def _api(contender: str) -> str | None:
    return _APIS.get(contender.partition(":")[0])


def label(run: dict[str, Any], contender: str) -> str:
    """A model's peer goes by its own name, since its description is of the device that it ran on."""
    if contender in ("llama.cpp", "transformers") or contender not in run["contenders"]:
        return contender
    return _api(contender) or run["contenders"][contender].get("name", contender)


def figures(row: Row, side: str) -> dict[str, dict[str, Any]]:
    """Those of "linattn" or "peers", by label."""
    return {label(row["run"], name): figure for name, figure in row[side].items()}


def apis(rows: list[Row]) -> list[str]:
    return [api for api in _APIS.values() if any(api in figures(row, "linattn") for row in rows)]


def hardware(rows: list[Row]) -> str:
    names = (row["run"]["contenders"][spec]["name"] for row in rows for spec in row["linattn"])
    return " and ".join(dict.fromkeys(names))


def sweep(rows: list[Row]) -> list[Row]:
    """One model's short prompts, if there are enough for a plot."""
    short: Records = {}
    for row in rows:
        kind, _, size = row["work"].partition("-")
        if kind == "prompt" and int(size) <= 128:
            short.setdefault(row["model"], []).append(row)
    return next((own for own in short.values() if len(own) >= _FEWEST_IN_A_SWEEP), [])


def _of_models(report: dict[str, Any], run: dict[str, Any]) -> Iterator[Row]:
    for record in report["rows"]:
        contenders, model = record["contenders"], record["name"]
        about = {name: {key: x.get(key) for key in ("name", "version")} for name, x in contenders.items()}
        for work in record["works"]:
            row = {"name": f"{model}/{work}", "model": model, "work": work, "linattn": {}, "peers": {}}
            for name, each in contenders.items():
                side = row["linattn" if _api(name) else "peers"]
                if "failure" in each:
                    side[name] = {"failure": each["failure"]}
                elif work in each["rates"]:
                    side[name] = {"value": each["rates"][work], "noise": each.get("noise", {}).get(work, [])}
            yield row | {"run": run | {"contenders": about}}


def _of_linattn_bench(report: dict[str, Any]) -> Iterator[tuple[str, Row]]:
    devices, rows = {each["device"]: each for each in report["devices"]}, dict[tuple[str, str], Row]()
    model = Path(report.get("model", "")).name.removesuffix(".gguf")
    for result in report["results"]:
        device = devices[result["device"]]
        if "step" in result:
            kind, row = "steps", {"name": result["step"], "work": result["work"]}
            values = {"value": result.get("median_ms"), "device_ms": result.get("device_ms")}
            row |= {key: device[key] for key in ("layers", "context")}
        elif model and "tolerance" not in result:
            work = result["workload"]
            kind, row = "engine", {"name": f"{model}/{work}", "model": model, "work": work}
            values = {"value": result.get("figures")}
        else:
            raise ValueError("of linattn-bench, expected only the results of --step or --engine")
        row |= {"linattn": {}, "peers": {}, "run": {"date": report["date"], "contenders": {}}}
        row = rows.setdefault((f"{device['kind']} {kind}", row["name"]), row)
        notes = {key: result[key] for key in ("noise", "failure") if key in result}
        row["linattn"][result["device"]] = values | notes
        row["run"]["contenders"][result["device"]] = {"name": device["name"], "version": device["driver"]}
    return ((kind, row) for (kind, _), row in rows.items())


def rows_of(report: dict[str, Any]) -> list[tuple[str, Row]]:
    """With their kinds. The report is the JSON of tools/bench_peers.py or of linattn-bench."""
    if "results" in report:
        return list(_of_linattn_bench(report))
    if report["small"]:
        raise ValueError("it was made with --small, so its figures mean nothing")
    run = {key: report[key] for key in ("date", "cores", "contenders")}
    if report["kind"].endswith(" models"):
        return [(report["kind"], row) for row in _of_models(report, run)]
    return [(f"{report['kind']} layers", row | {"run": run}) for row in report["rows"]]


def _contenders(row: Row) -> dict[str, dict[str, Any]]:
    return figures(row, "linattn") | figures(row, "peers")


def merge(records: Records, kind: str, row: Row, force: bool) -> str | None:
    """Puts a row in the place of the one with its name, or says why not.

    A row is replaced whole, because only figures of one run can be compared.
    """
    rows, new = records.setdefault(kind, []), _contenders(row)
    if failed := [name for name, figure in new.items() if "failure" in figure]:
        return f"{', '.join(failed)} failed"
    at = next((at for at, old in enumerate(rows) if old["name"] == row["name"]), len(rows))
    for old in rows[at : at + 1] * (not force):
        if old["run"]["date"] > row["run"]["date"]:
            return f"the page has a later one, of {old['run']['date']}; --force replaces it"
        if lost := [name for name in _contenders(old) if name not in new]:
            return f"it lacks {', '.join(lost)}; --force replaces the row all the same"
    rows[at : at + 1] = [row]
    return None


def read(path: Path) -> Records:
    stored = json.loads(path.read_text("utf-8")) if path.exists() else {}
    return {
        kind: [row | {"run": each["runs"][row["run"]]} for row in each["rows"]]
        for kind, each in stored.items()
    }


def with_recorded_peers(records: Records, path: Path) -> Records:
    """Adds the peers of a separate run, which the file describes, unless a row's own run had them."""
    recorded = json.loads(path.read_text("utf-8")) if path.exists() else {}
    joined = dict(records)
    for kind in recorded.keys() & records.keys():
        joined[kind] = []
        for row in records[kind]:
            values = recorded[kind]["figures"].get(row["name"], {})
            measured = figures(row, "peers")
            peers = {name: {"value": value} for name, value in values.items() if name not in measured}
            added = {"peers": row["peers"] | peers, "note": recorded[kind]["about"]}
            joined[kind].append(row | added if peers else row)
    return joined


def write(records: Records, path: Path) -> None:
    """In the file, a row's `run` is an index into the `runs` of its kind."""
    stored = {}
    for kind, rows in records.items():
        runs = [row["run"] for row in rows]
        runs = [run for at, run in enumerate(runs) if run not in runs[:at]]
        stored[kind] = {"runs": runs, "rows": [row | {"run": runs.index(row["run"])} for row in rows]}
    path.write_text(json.dumps(stored, ensure_ascii=False, separators=(",", ":")) + "\n", "utf-8")
