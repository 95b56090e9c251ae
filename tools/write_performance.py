#!/usr/bin/env python3
"""Adds reports to docs/performance.json, and from that writes the tables and charts of the manual.

A report is the JSON of tools/bench_peers.py, or of linattn-bench with --step or --engine. Each of its rows
replaces the one of the same name, and the others stay, with their own dates. A row is left out if a
contender failed in it, if it is older, or if it lacks a contender that the page has. The peers in
docs/peers.json are shown too. It needs matplotlib.
"""

from __future__ import annotations

import json
import re
from pathlib import Path

import click
from peers import charts, records, tables
from peers.options import UserPath

_DOCS = Path(__file__).resolve().parent.parent / "docs"


def filled(page: Path, blocks: dict[str, str]) -> str:
    """The page's text, with each block between <!-- NAME --> and <!-- end NAME -->."""
    text = page.read_text("utf-8")
    for name, block in blocks.items():
        found = re.search(f"(?<=<!-- {name} -->\n).*(?=<!-- end {name} -->)", text, re.DOTALL)
        if found is None:
            raise click.ClickException(f"{page} has no <!-- {name} --> ... <!-- end {name} --> to fill")
        text = f"{text[: found.start()]}{block}\n{text[found.end() :]}"
    return text


def pages(kept: records.Records, docs: Path) -> dict[Path, str]:
    sections = {kind: tables.SECTIONS[kind.split()[1]](rows) for kind, rows in kept.items() if rows}
    blocks = {docs / "performance.md": sections, docs.parent / "README.md": {"speed": tables.headlines(kept)}}
    return {page: filled(page, own) for page, own in blocks.items() if page.exists()}


@click.command(help=__doc__)
@click.argument("reports", nargs=-1, type=UserPath(exists=True, dir_okay=False))
@click.option("--docs", type=UserPath(exists=True, file_okay=False), default=_DOCS, help="Another folder.")
@click.option("--force", is_flag=True, help="Also take rows that are older, or lack a contender.")
def main(reports: tuple[Path, ...], docs: Path, force: bool) -> None:
    kept = records.read(docs / "performance.json")
    places = (docs / "performance.md").read_text("utf-8")
    for path in reports:
        try:
            rows = records.rows_of(json.loads(path.read_bytes()))
        except (ValueError, KeyError, TypeError) as error:
            raise click.ClickException(f"{path} is no report to publish: {error!r}") from error
        for kind, row in rows:
            has_place = f"<!-- {kind} -->" in places
            if reason := records.merge(kept, kind, row, force) if has_place else "the page has no such table":
                click.echo(f"left out {kind} {row['name']}: {reason}", err=True)
    shown = records.with_recorded_peers(kept, docs / "peers.json")
    for page, text in pages(shown, docs.resolve()).items():
        page.write_text(text, "utf-8")
    records.write(kept, docs / "performance.json")
    charts.draw(shown, docs)


if __name__ == "__main__":
    main()
