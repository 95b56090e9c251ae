"""The tables and charts of whole models in docs/performance.md."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from peers.page import APIS, COLOURS, save, table

Report = dict[str, Any]

_WORKS = {"decode": "Decode", "sampled": "Decode with top-k and top-p"}
_SIZED = {"prompt": "Prompt of {:,}", "batch": "{:,} sequences", "context": "Decode after {:,}"}
_CHARTED = ("decode", "prompt-512", "prompt-4096", "batch-32")
_FEWEST_IN_A_SWEEP = 10


def _work(name: str) -> str:
    kind, _, size = name.partition("-")
    return _WORKS.get(name) or _SIZED[kind].format(int(size))


def _rates(row: Report) -> dict[str, dict[str, float]]:
    """By contender, linattn's APIs first."""
    return {
        APIS.get(name.partition(":")[0], name): each.get("rates", {})
        for name, each in row["contenders"].items()
    }


def _swept(row: Report) -> list[str]:
    """Its short prompts, if there are enough for a plot."""
    short = [work for work in row["works"] if work.startswith("prompt-") and int(work[7:]) <= 128]
    return short if len(short) >= _FEWEST_IN_A_SWEEP else []


def section(report: Report) -> str:
    about = {
        f"{APIS.get(name.partition(':')[0], name)}: {each['name']}, {each['version']}": None
        for row in report["rows"]
        for name, each in row["contenders"].items()
        if "rates" in each
    }
    apis = [api for api in APIS.values() if any(api in _rates(row) for row in report["rows"])]
    lines = []
    for row in report["rows"]:
        rates, label = _rates(row), row["name"]
        peer = next((rates[name] for name in rates if name not in apis), {})
        for work in (work for work in row["works"] if work not in _swept(row)):
            ours = [rates.get(api, {}).get(work) for api in apis]
            figures = [
                f"{x:,.0f}" if x and x >= 100 else f"{x:.1f}" if x else "" for x in (*ours, peer.get(work))
            ]
            ratio = f"{max(x or 0 for x in ours) / peer[work]:.2f}" if work in peer else ""
            lines.append([label, _work(work), *figures, ratio])
            label = ""
    head = f"Measured on {report['date']}, with {report['cores']} CPU cores. Figures are tokens/s."
    rows = table(["Model", "Work", *apis, "Peer", "The faster over the peer"], lines)
    return "\n".join([head, "", *(f"- {each}." for each in about), "", *rows])


def draw(report: Report, path: Path) -> None:
    """A panel of bars for each work."""
    from matplotlib.figure import Figure

    rows = [row for row in report["rows"] if "no matrix" not in row["name"] and "decode" in row["works"]]
    works = [work for work in _CHARTED if any(work in row["works"] for row in rows)]
    figure = Figure(figsize=(2.6 * len(works) + 1.5, 0.62 * len(rows) + 1.2), layout="constrained")
    for plot, work in zip(figure.subplots(1, len(works), squeeze=False, sharey=True)[0], works, strict=True):
        for index, name in enumerate(_rates(rows[0])):
            found = {
                at + 0.27 * (index - 1): _rates(row).get(name, {}).get(work) for at, row in enumerate(rows)
            }
            bars = {at: rate for at, rate in found.items() if rate}
            drawn = plot.barh(
                list(bars), list(bars.values()), 0.25, color=COLOURS.get(name, "#999999"), label=name
            )
            plot.bar_label(drawn, fmt="{:,.0f}", padding=2, fontsize=7)
        plot.set_title(f"{_work(work)}, tokens/s", loc="left", fontsize=10)
        plot.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=9)
        plot.set(xticks=[], ylim=(len(rows) - 0.5, -0.5), xmargin=0.25)
        plot.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(*plot.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    save(figure, path)


def draw_sweep(report: Report, path: Path) -> bool:
    """The time of a pass against its tokens. False if no model has enough short prompts."""
    from matplotlib.figure import Figure

    row = next(filter(_swept, report["rows"]), None)
    if row is None:
        return False
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    plot = figure.subplots()
    for name, rates in _rates(row).items():
        points = sorted(
            (int(work[7:]), 1e3 * int(work[7:]) / rates[work]) for work in _swept(row) if work in rates
        )
        plot.plot(*zip(*points, strict=True), ".-", color=COLOURS.get(name, "#999999"), label=name)
    plot.set(xlabel="Tokens in the pass", ylabel="ms", ylim=0, xlim=0)
    plot.set_title(row["name"], loc="left", fontsize=10)
    plot.legend(frameon=False)
    plot.spines[["top", "right"]].set_visible(False)
    save(figure, path)
    return True
