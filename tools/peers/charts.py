"""The charts of docs/performance.md."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from peers.records import Records, Row, apis, figures, hardware, sweep
from peers.tables import model_work

_COLOURS = {"OpenCL": "#1f6fb2", "Vulkan": "#d1622b", "llama.cpp CUDA": "#555555"}
_PEER_COLOUR = "#aaaaaa"
_MODEL_WORKS = ("decode", "batch-4", "batch-32", "prompt-4096")
# The names of rows that vary a size and say nothing new. The tables have them.
_VARIANTS = {"odd", "hv48", "d64", "d256"}


def _values(row: Row) -> dict[str, float]:
    return {name: x["value"] for side in ("linattn", "peers") for name, x in figures(row, side).items()}


def _models(rows: list[Row]) -> Figure | None:
    """A panel of bars for each work."""
    rows = [
        row
        for row in rows
        if row["work"] in _MODEL_WORKS and row["peers"] and "no matrix" not in row["model"]
    ]
    if not rows:
        return None
    models = list(dict.fromkeys(row["model"] for row in rows))
    works = [work for work in _MODEL_WORKS if any(row["work"] == work for row in rows)]
    contenders = list(dict.fromkeys(name for row in rows for name in _values(row)))
    step = 0.82 / len(contenders)
    figure = Figure(figsize=(2.1 * len(works) + 1.8, 0.8 * len(models) + 1.3), layout="constrained")
    for plot, work in zip(figure.subplots(1, len(works), squeeze=False, sharey=True)[0], works, strict=True):
        rates = {models.index(row["model"]): _values(row) for row in rows if row["work"] == work}
        for index, name in enumerate(contenders):
            bars = {
                at + step * (index - (len(contenders) - 1) / 2): own[name]
                for at, own in rates.items()
                if name in own
            }
            colour = _COLOURS.get(name, _PEER_COLOUR)
            drawn = plot.barh(list(bars), list(bars.values()), 0.92 * step, color=colour, label=name)
            plot.bar_label(drawn, fmt="{:,.0f}", padding=2, fontsize=8)
        plot.set_title(model_work(work), loc="left", fontsize=10)
        plot.set_yticks(range(len(models)), models, fontsize=9)
        plot.set(xticks=[], ylim=(len(models) - 0.5, -0.5), xmargin=0.3)
        plot.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Tokens/s on {hardware(rows)}; each panel has its own scale", fontsize=11)
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=len(contenders), frameon=False)
    return figure


def _passes(rows: list[Row]) -> Figure | None:
    """The time of a pass against its tokens."""
    if not rows:
        return None
    rates = dict(sorted((int(row["work"].partition("-")[2]), _values(row)) for row in rows))
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    plot = figure.subplots()
    for name in _values(rows[0]):
        times = {tokens: 1e3 * tokens / own[name] for tokens, own in rates.items() if name in own}
        plot.plot(list(times), list(times.values()), ".-", color=_COLOURS.get(name, _PEER_COLOUR), label=name)
    plot.set(xlabel="Tokens in the pass", ylabel="ms (lower is faster)", ylim=0, xlim=0)
    dates = ", ".join(sorted({row["run"]["date"] for row in rows}))
    plot.set_title(f"{rows[0]['model']} on {hardware(rows)}, {dates}", loc="left", fontsize=10)
    plot.legend(frameon=False)
    plot.spines[["top", "right"]].set_visible(False)
    return figure


def _speedups(plot: Any, rows: list[Row]) -> None:
    """Bars start at 1 on a logarithmic axis, so those that point left are where linattn is behind."""
    fastest = [min((x["value"], name) for name, x in figures(row, "peers").items()) for row in rows]
    columns = apis(rows)
    for index, api in enumerate(columns):
        shift = 0.38 * (index - (len(columns) - 1) / 2)
        ratios = {
            at + shift: fastest[at][0] / _values(row)[api]
            for at, row in enumerate(rows)
            if api in _values(row)
        }
        widths = [ratio - 1 for ratio in ratios.values()]
        drawn = plot.barh(list(ratios), widths, 0.36, left=1, color=_COLOURS.get(api), label=api)
        plot.bar_label(drawn, [f"{ratio:.2f}" for ratio in ratios.values()], padding=3, fontsize=8)
    plot.axvline(1, color="#555555", linewidth=1)
    labels = [f"{row['work']}\nagainst {peer}" for row, (_, peer) in zip(rows, fastest, strict=True)]
    plot.set_yticks(range(len(rows)), labels, fontsize=8)
    plot.set(ylim=(len(rows) - 0.5, -0.5), xmargin=0.1)
    plot.use_sticky_edges = False
    plot.set_xscale("log", base=2)
    plot.xaxis.set_major_formatter("{x:g}")
    plot.set_title(hardware(rows), loc="left", fontsize=10)
    plot.legend(loc="lower right", frameon=False, fontsize=8)
    plot.spines[["top", "right"]].set_visible(False)


def _layers(*kinds: list[Row]) -> Figure | None:
    """A panel for each kind of device."""
    panels = [
        [x for x in rows if x["peers"] and x["unit"] == "ms" and _VARIANTS.isdisjoint(x["name"].split("-"))]
        for rows in kinds
    ]
    if not (panels := list(filter(None, panels))):
        return None
    heights = [len(rows) + 0.5 for rows in panels]
    figure = Figure(figsize=(8.5, 0.42 * sum(heights) + 1.2), layout="constrained")
    plots = figure.subplots(len(panels), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for plot, rows in zip(plots, panels, strict=True):
        _speedups(plot, rows)
    plots[-1].set_xlabel("The fastest peer's time over linattn's. Right of 1, linattn is faster.", fontsize=9)
    return figure


def draw(records: Records, folder: Path) -> None:
    """The same records give the same files."""
    models = records.get("gpu models", [])
    charts = {
        "models.svg": _models(models),
        "rows.svg": _passes(sweep(models)),
        "performance.svg": _layers(records.get("gpu layers", []), records.get("cpu layers", [])),
    }
    with rc_context({"svg.hashsalt": "linattn", "svg.fonttype": "none"}):
        for name, figure in charts.items():
            if figure:
                figure.savefig(folder / name, metadata={"Date": None})
