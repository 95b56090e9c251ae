#!/usr/bin/env python3
"""Fills the tables of docs/performance.md and draws its charts, from the JSON of tools/bench_peers.py.

Give any reports, of layers or models, on a GPU or CPU. A later report's rows replace an earlier one's of the
same name, and a kind of device that has no report keeps the figures that it has in docs/performance.json.
It needs matplotlib.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import click
from peers import model_page
from peers.page import APIS, COLOURS, save, table

Report = dict[str, Any]

_DOCS = Path(__file__).resolve().parent.parent / "docs"


def merged(reports: list[Report]) -> dict[str, Report]:
    """One report for each kind of device."""
    kinds: dict[str, Report] = {}
    for report in reports:
        if report["small"]:
            raise click.ClickException("a report was made with --small, so its figures mean nothing")
        earlier = kinds.get(report["kind"], {"rows": [], "contenders": {}})
        for name in earlier["contenders"].keys() & report["contenders"].keys():
            if len({each["contenders"][name].get("name") for each in (earlier, report)} - {None}) > 1:
                raise click.ClickException(f"the reports were made on different devices as {name}")
        rows = {row["name"]: row for row in earlier["rows"] + report["rows"]}
        contenders = earlier["contenders"] | report["contenders"]
        kinds[report["kind"]] = report | {"rows": list(rows.values()), "contenders": contenders}
    return kinds


def _label(report: Report, contender: str) -> str:
    return APIS.get(contender.partition(":")[0]) or report["contenders"][contender].get("name", contender)


def _devices(report: Report) -> list[str]:
    return list(dict.fromkeys(name for row in report["rows"] for name in row["linattn"]))


def _number(figure: dict[str, Any] | None, unit: str) -> str:
    if figure is None or figure["value"] is None:
        return "not measured" if figure is None else "failed"
    value = figure["value"]
    digits = f"{value:,.0f}" if value >= 100 or not value else f"{value:#.3g}"
    return digits + {"ms": "", "x": "x"}.get(unit, f" {unit}")


def _table(report: Report, rows: list[dict[str, Any]], with_peers: bool) -> list[str]:
    devices = _devices(report)
    unit = ", ms" if with_peers else ""
    head = ["Work", *(_label(report, name) + unit for name in devices), *["Peers, ms"] * with_peers]
    lines = []
    for row in rows:
        ours = [_number(row["linattn"].get(name), row["unit"]) for name in devices]
        peers = ", ".join(f"{_label(report, name)} {_number(x, 'ms')}" for name, x in row["peers"].items())
        lines.append([row["work"], *ours, *[peers] * with_peers])
    return table(head, lines)


def section(report: Report) -> str:
    """The hardware, the versions and the tables of one kind of device."""
    about = {name: each for name, each in report["contenders"].items() if "failure" not in each}
    lines = [f"Measured on {report['date']}, with {report['cores']} CPU cores.", ""]
    for name, each in about.items():
        if limits := each.get("limits"):
            rates = [
                f"copies {limits['copy'] / 1e9:,.0f} GB/s",
                f"float32 {limits['fma'] / 1e9:,.0f} GFLOP/s",
            ]
            rates += [f"matrix units {limits['matrix'] / 1e9:,.0f} GFLOP/s"] if limits["matrix"] else []
            lines.append(f"- {_label(report, name)}: {each['name']}, {each['version']}; {', '.join(rates)}.")
    if peers := [f"{each['name']} {each['version']}" for each in about.values() if "limits" not in each]:
        lines.append(f"- Peers: {', '.join(peers)}.")
    for timed in (True, False):
        if found := _table(report, [row for row in report["rows"] if (row["unit"] == "ms") == timed], timed):
            lines += ["", *found]
    return "\n".join(lines)


def speedups(report: Report) -> list[tuple[str, dict[str, float]]]:
    """For each row that has a target and a peer: its label, and the fastest peer's time over linattn's."""
    bars = []
    for row in report["rows"]:
        peers = {name: each["value"] for name, each in row["peers"].items() if each["value"]}
        if peers and row["targets"]:
            best = min(peers, key=peers.__getitem__)
            ours = {name: each["value"] for name, each in row["linattn"].items() if each["value"]}
            ratios = {_label(report, name): peers[best] / value for name, value in ours.items()}
            bars.append((f"{row['work']}\nagainst {_label(report, best)}", ratios))
    return bars


def draw(kinds: dict[str, Report], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = [
        (report, bars) for _, report in sorted(kinds.items(), reverse=True) if (bars := speedups(report))
    ]
    heights = [len(bars) + 0.5 for _, bars in panels]
    figure = Figure(figsize=(8.5, 0.42 * sum(heights) + 1.2), layout="constrained")
    axes = figure.subplots(len(panels), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for plot, (report, bars) in zip(axes, panels, strict=True):
        apis = list(dict.fromkeys(api for _, ratios in bars for api in ratios))
        for index, api in enumerate(apis):
            shift = 0.38 * (index - (len(apis) - 1) / 2)
            points = {at + shift: ratios[api] for at, (_, ratios) in enumerate(bars) if api in ratios}
            drawn = plot.barh(list(points), list(points.values()), 0.36, color=COLOURS.get(api), label=api)
            plot.bar_label(drawn, fmt="%.2f", padding=3, fontsize=8)
        plot.axvline(1, color="#555555", linewidth=1, linestyle="--", zorder=0)
        plot.set_yticks(range(len(bars)), [label for label, _ in bars], fontsize=8)
        plot.set_ylim(len(bars) - 0.5, -0.5)
        plot.margins(x=0.08)
        plot.set_title(report["contenders"][_devices(report)[0]].get("name", ""), loc="left", fontsize=10)
        plot.legend(loc="lower right", frameon=False, fontsize=8)
        plot.spines[["top", "right"]].set_visible(False)
    axes[-1].set_xlabel("Fastest peer's time over linattn's (above 1, linattn is faster)", fontsize=9)
    save(figure, path)


@click.command(help=__doc__)
@click.argument("reports", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--docs", type=click.Path(file_okay=False, path_type=Path), default=_DOCS, help="Another folder."
)
def main(reports: tuple[Path, ...], docs: Path) -> None:
    kept, page = docs / "performance.json", docs / "performance.md"
    kinds = json.loads(kept.read_text("utf-8")) if kept.exists() else {}
    kinds |= merged([json.loads(path.read_text("utf-8")) for path in reports])
    layers = {kind: report for kind, report in kinds.items() if not kind.endswith(" models")}
    blocks = {kind: (section if kind in layers else model_page.section)(each) for kind, each in kinds.items()}
    if any(map(speedups, layers.values())):
        draw(layers, docs / "performance.svg")
        blocks["chart"] = "![The fastest peer's time over linattn's, for each workload](performance.svg)"
    if models := kinds.get("gpu models"):
        model_page.draw(models, docs / "models.svg")
        if model_page.draw_sweep(models, docs / "rows.svg"):
            blocks["rows"] = "![The time of a pass against its tokens](rows.svg)"
    text = page.read_text("utf-8")
    for name, block in blocks.items():
        found = re.search(f"(?<=<!-- {name} -->\n).*(?=<!-- end {name} -->)", text, re.DOTALL)
        if found is None:
            raise click.ClickException(f"{page} has no <!-- {name} --> ... <!-- end {name} --> to fill")
        text = f"{text[: found.start()]}{block}\n{text[found.end() :]}"
    page.write_text(text, "utf-8")
    kept.write_text(json.dumps(kinds, ensure_ascii=False, separators=(",", ":")) + "\n", "utf-8")


if __name__ == "__main__":
    main()
