"""tools/write_performance.py: a new run joins the published figures, and each keeps its own date."""

import json
import shutil
import sys

import machine
import pytest
from click.testing import CliRunner

sys.path.insert(0, str(machine.ROOT / "tools"))

import write_performance
from peers import charts, records

from linattn.bench import steps
from linattn.cli import bench

DOCS = machine.ROOT / "docs"
MODEL, LATER = "Qwen3.5-9B-Q4_K_M", "2099-01-01"
WITH_A_PEER = "LFM2-8B-A1B-Q4_K_M"  # in its own run


@pytest.fixture
def docs(tmp_path):
    shutil.copy(machine.ROOT / "README.md", tmp_path)
    return shutil.copytree(DOCS, tmp_path / "docs", ignore=shutil.ignore_patterns("*.svg"))


@pytest.fixture
def publish(docs, monkeypatch):
    monkeypatch.setenv("HOME", str(docs.parent))
    monkeypatch.setattr(charts, "draw", lambda *_: None)

    def run(report, *options):
        (docs.parent / "run.json").write_text(json.dumps(report))
        return CliRunner().invoke(write_performance.main, ["--docs=~/docs", "~/run.json", *options])

    return run


def decode(date=LATER, model=MODEL, **changes):
    """A report of one work of one model."""
    rates = {"opencl:0": 4321, "vulkan:0": 3210, "llama.cpp": 2109}
    contenders = {
        name: {"name": "a GPU", "version": "1", "rates": {"decode": x}} for name, x in rates.items()
    }
    contenders["vulkan:0"]["noise"] = {"decode": ["a wide spread"]}
    contenders["llama.cpp"] = changes.get("peer", contenders["llama.cpp"])
    row = {"name": model, "works": ["decode"], "contenders": {name: x for name, x in contenders.items() if x}}
    return {"date": date, "cores": 3, "small": False, "kind": "gpu models", "contenders": {}, "rows": [row]}


def test_the_manual_has_the_figures_of_the_records(tmp_path):
    kept = records.with_recorded_peers(records.read(DOCS / "performance.json"), DOCS / "peers.json")
    pages = write_performance.pages(kept, DOCS)
    assert len(pages) == 2 and all(page.read_text("utf-8") == text for page, text in pages.items())
    charts.draw(kept, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in DOCS.glob("*.svg")}
    assert MODEL in (tmp_path / "rows.svg").read_text("utf-8")
    assert "llama.cpp CUDA" in (tmp_path / "models.svg").read_text("utf-8")


def test_a_partial_run_replaces_only_its_own_rows(docs, publish):
    before = records.read(docs / "performance.json")
    assert publish(decode()).exit_code == 0
    after = records.read(docs / "performance.json")
    pairs = [pair for kind in before for pair in zip(before[kind], after[kind], strict=True)]
    assert [(new["name"], new["run"]["date"]) for old, new in pairs if new != old] == [
        (f"{MODEL}/decode", LATER)
    ]
    page, cells = (
        (docs / "performance.md").read_text("utf-8"),
        "| **4,321** | 3,210† | llama.cpp 2,109, llama.cpp CUDA 229 |",
    )
    number = page.partition(f"{cells} 2.05 | ")[2].split()[0]
    assert f"- Run {number}: {LATER}, 3 CPU cores. OpenCL: a GPU" in page and "† Noisy" in page
    assert cells in (docs.parent / "README.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("report", "reason", "can_be_forced"),
    [
        (decode("2000-01-01"), "a later one", True),
        (decode(model=WITH_A_PEER, peer=None), "it lacks llama.cpp", True),
        (decode(peer={"failure": "it crashed"}), "llama.cpp failed", False),
    ],
)
def test_a_worse_row_is_left_out_and_named(report, reason, can_be_forced, docs, publish):
    before = (docs / "performance.json").read_bytes()
    assert reason in publish(report).stderr and (docs / "performance.json").read_bytes() == before
    assert publish(report, "--force").exit_code == 0
    assert ("4,321" in (docs / "performance.md").read_text("utf-8")) == can_be_forced


def test_the_steps_of_linattn_bench_are_published(docs, publish, monkeypatch):
    monkeypatch.setattr(steps, "scale_for", lambda _: steps.Scale(4, 4, 2, 4))
    report = json.loads(
        CliRunner().invoke(bench.main, ["--backend=numpy", "--step=reorder", "--json"]).stdout
    )
    assert "left out cpu steps reorder: the page has no such table" in publish(report).stderr
    report["devices"][0]["kind"], report["results"][0]["median_ms"] = "gpu", 7.654
    assert publish(report, "--force").exit_code == 0
    assert "| Reorder 2 sequences |  |  | 7.65 (0)" in (docs / "performance.md").read_text("utf-8")


@pytest.mark.parametrize("report", [[], {}, decode() | {"small": True}])
def test_what_is_no_report_is_refused(report, publish):
    done = publish(report)
    assert done.exit_code == 1 and "run.json is no report to publish" in done.stderr
