"""The tables of docs/performance.md and of the README, in Markdown."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from peers.records import Records, Row, apis, figures, hardware, label, sweep

Line = tuple[Row, list[str]]  # the cells of a line, and the row that they are from

_MODEL_WORKS = {
    "decode": "Decode",
    "sampled": "Decode with top-k and top-p",
    "context": "Decode after {:,}",
    "prompt": "Prompt of {:,}",
    "batch": "{:,} sequences",
}
_ENGINE_FIGURES = {
    "serve": {
        "tokens_per_s": ("tokens/s, prompts included", ",.0f"),
        "busy_at_least": ("the device is busy, at least", ".0%"),
        "kernels_compiled": ("kernels compiled after the warm-up", ".0f"),
    },
    "turn": {
        "first_token_ms": ("first token, ms", ".1f"),
        "with_answer_rewritten_ms": ("the same, if the last answer was rewritten", ".1f"),
    },
    "drafts": {
        "decode_ms": ("a token with no drafts, ms", ".2f"),
        "verify_over_decode": ("times that, with 4 wrong drafts at every step", ".1f"),
        "backing_off_over_decode": ("times that, with wrong drafts and the engine's pauses", ".3f"),
    },
    "mtp": {
        "decode_ms": ("a token with no drafts, ms", ".2f"),
        "round_over_decode": ("times that, for a round of 3 drafts", ".2f"),
        "common_round_over_decode": ("the same, drafting among the commonest quarter of tokens", ".2f"),
        "tokens_per_round": ("tokens from such a round", ".2f"),
        "token_over_plain": ("time of a token with drafts, over without", ".3f"),
        "batch_over_plain": ("the same, of 32 sequences", ".3f"),
        "prompt_over_plain": ("the same, of a prompt", ".3f"),
    },
    "options": {
        "penalised_batch_over_greedy": ("32 sequences with a penalty and filters, over greedy", ".2f"),
        "penalised_over_greedy": ("one sequence, the same", ".2f"),
        "logprobs_over_none": ("`logprobs=5`, over none", ".2f"),
        "scored_prompt_over_plain": ("`prompt_logprobs`, over the prompt alone", ".2f"),
    },
    "schema": {
        "one_over_plain": ("time of a token under a schema, over without", ".2f"),
        "batch_over_plain": ("the same, of 32 sequences", ".2f"),
    },
    "restart": {
        "computed_ms": ("first token after 16,000, ms", ".0f"),
        "from_disk_ms": ("the same, from a `cache_dir`", ".0f"),
    },
    "copy": {
        "tokens_per_s": ("tokens/s without drafts", ",.0f"),
        "with_lookup": ("tokens/s with lookup", ",.0f"),
        "tokens_per_pass": ("tokens in a pass with lookup", ".1f"),
    },
    "growth": {
        "device_mib": ("MiB added on the device", ".0f"),
        "host_mib": ("MiB added on the host", ".0f"),
    },
}
_HEADLINES = {
    "gpu models": [f"Qwen3.5-9B-Q4_K_M/{work}" for work in ("decode", "prompt-4096", "batch-32")],
    "gpu layers": ["delta-prefill-f16", "attention-prefill-f16"],
    "cpu models": ["Qwen3.5-0.8B-Q4_K_M/decode"],
    "cpu layers": ["delta-prefill-f32"],
}
_NOISY = "†"


def model_work(name: str) -> str:
    kind, _, size = name.partition("-")
    return _MODEL_WORKS[kind].format(int(size or 0))


def _digits(value: float) -> str:
    """Three significant digits, but no finer than the tenth of a microsecond in a time in ms."""
    if value >= 100 or not value:
        return f"{value:,.0f}"
    return f"{value:.4f}" if value < 0.01 else f"{value:#.3g}"


def _marked(text: str, figure: dict[str, Any]) -> str:
    return text + _NOISY * bool(figure.get("noise"))


def _own(row: Row, columns: Sequence[str], show: Callable[[dict[str, Any]], str]) -> list[str]:
    ours = figures(row, "linattn")
    return [_marked(show(ours[api]), ours[api]) if api in ours else "" for api in columns]


def _beside_peers(row: Row, columns: Sequence[str]) -> list[str]:
    """A cell for each API, and one for the peers. The best figure is bold."""
    peers = figures(row, "peers")
    values = [each["value"] for each in (*row["linattn"].values(), *peers.values())]
    best = (max if "model" in row else min)(values) if peers else None

    def show(figure: dict[str, Any]) -> str:
        return ("**{}**" if figure["value"] == best else "{}").format(_digits(figure["value"]))

    return [
        *_own(row, columns, show),
        ", ".join(f"{name} {_marked(show(x), x)}" for name, x in peers.items()),
    ]


def _markdown(head: list[str], lines: list[list[str]]) -> str:
    table = "\n".join("| " + " | ".join(cells) + " |" for cells in (head, ["---"] * len(head), *lines))
    return table + f"\n\n{_NOISY} Noisy: its samples were widely spread." * (_NOISY in table)


def _described(run: dict[str, Any]) -> str:
    """The date, the hardware and the versions."""
    parts = [run["date"] + f", {run.get('cores')} CPU cores" * ("cores" in run)]
    for contender, about in run["contenders"].items():
        if about.get("version"):
            name, text = label(run, contender), f"{about['name']}, {about['version']}"
            parts.append(f"{name} {about['version']}" if name == about["name"] else f"{name}: {text}")
        if limits := about.get("limits"):
            units = {"copy": "copy {} GB/s", "fma": "float32 {} GFLOP/s", "matrix": "matrix units {} GFLOP/s"}
            rates = (unit.format(f"{limits[key] / 1e9:,.0f}") for key, unit in units.items() if limits[key])
            parts[-1] += f" ({', '.join(rates)})"
    return ". ".join(parts) + "."


def _section(*tables: tuple[list[str], list[Line]]) -> str:
    """Tables, and then the runs behind them. If there are several, a column says which gave each line."""
    runs = list(dict.fromkeys(_described(row["run"]) for _, lines in tables for row, _ in lines))
    parts = []
    for head, lines in tables:
        if len(runs) > 1:
            head = [*head, "Run"]
            lines = [(row, [*cells, str(runs.index(_described(row["run"])) + 1)]) for row, cells in lines]
        parts += [_markdown(head, [cells for _, cells in lines])] * bool(lines)
    listed = "\n".join(f"- Run {number}: {run}" for number, run in enumerate(runs, 1))
    notes = dict.fromkeys(row["note"] for _, lines in tables for row, _ in lines if "note" in row)
    return "\n\n".join([*parts, listed if len(runs) > 1 else f"Measured on {''.join(runs)}", *notes])


def _grouped(lines: list[Line], depth: int) -> list[Line]:
    """Lines that start with the same `depth` cells come together, and only the first shows them."""
    groups: dict[tuple[str, ...], list[Line]] = {}
    for row, cells in lines:
        group = groups.setdefault(tuple(cells[:depth]), [])
        group.append((row, [""] * depth + cells[depth:] if group else cells))
    return [line for group in groups.values() for line in group]


def layers(rows: list[Row]) -> str:
    columns, timed, others = apis(rows), list[Line](), list[Line]()
    for row in rows:
        if row["unit"] == "ms":
            timed.append((row, [row["work"], *_beside_peers(row, columns)]))
        else:
            unit = "ratio" if row["unit"] == "x" else row["unit"]
            others.append((row, [row["work"], unit, *_beside_peers(row, columns)]))
    head = ["Work", *(f"{name}, ms" for name in (*columns, "Peers"))]
    return _section((head, timed), (["Work", "Unit", *columns, "Peers"], others))


def models(rows: list[Row]) -> str:
    columns, plotted, lines = apis(rows), sweep(rows), list[Line]()
    for row in (row for row in rows if row not in plotted):
        best = max(each["value"] for each in row["linattn"].values())
        peers = [peer["value"] for peer in row["peers"].values()]
        ratio = f"{best / max(peers):.2f}" if peers else ""
        lines.append((row, [row["model"], model_work(row["work"]), *_beside_peers(row, columns), ratio]))
    return _section((["Model", "Work", *columns, "Peers", "linattn over the best peer"], _grouped(lines, 1)))


def steps(rows: list[Row]) -> str:
    def show(figure: dict[str, Any]) -> str:
        return f"{_digits(figure['value'])} ({_digits(figure['device_ms'])})"

    columns = apis(rows)
    lines = [(row, [f"`{row['name']}`", row["work"], *_own(row, columns, show)]) for row in rows]
    sizes = dict.fromkeys("{layers} mixers and {context:,} tokens of context".format(**row) for row in rows)
    return _section((["`--step`", f"Work, with {' or '.join(sizes)}", *columns], lines))


def engine(rows: list[Row]) -> str:
    def line(row: Row, key: str, text: str, form: str) -> Line:
        cells = _own(row, columns, lambda figure: format(figure["value"][key], form))
        return row, [row["model"], f"`{row['work']}`", text, *cells]

    columns = apis(rows)
    lines = [line(row, key, *shown) for row in rows for key, shown in _ENGINE_FIGURES[row["work"]].items()]
    return _section((["Model", "`--engine`", "Figure", *columns], _grouped(lines, 2)))


_RECORDED_PEERS = (
    " On the GPU, llama.cpp and flash-linear-attention are from separate runs."
    " llama.cpp uses Vulkan unless it says CUDA."
)


def headlines(records: Records) -> str:
    """For the README."""
    chosen = [
        (kind[:3].upper(), row)
        for kind, names in _HEADLINES.items()
        for row in records.get(kind, ())
        if row["name"] in names
    ]
    columns, lines = apis([row for _, row in chosen]), []
    for place, row in chosen:
        work = f"{row['model']}, {model_work(row['work']).lower()}" if "model" in row else row["work"]
        lines.append([place, work, "tokens/s" if "model" in row else "ms", *_beside_peers(row, columns)])
    rows = {place: [row for own, row in chosen if own == place] for place, _ in chosen}
    cores = " or ".join(dict.fromkeys(str(row["run"]["cores"]) for row in rows.get("CPU", ())))
    names = (
        f"{place}: {f'{cores} cores of ' * (place == 'CPU')}{hardware(own)}." for place, own in rows.items()
    )
    note = _RECORDED_PEERS if any("note" in row for _, row in chosen) else ""
    return _markdown(["On", "Work", "Unit", *columns, "Peers"], lines) + "\n\n" + " ".join(names) + note


SECTIONS: dict[str, Callable[[list[Row]], str]] = {
    each.__name__: each for each in (layers, models, steps, engine)
}
