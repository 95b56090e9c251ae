"""The comparison with the peers, at small sizes."""

import json
import sys

import machine
import pytest
from click.testing import CliRunner

sys.path.insert(0, str(machine.ROOT / "tools"))

import bench_peers
from peers import records, tables
from peers.contest import Contest
from peers.rows import Row

from linattn.bench.workloads import Attention

ROWS = [
    "delta-decode",
    "attention-decode-f32",
    "history-memory",
    "fork",
    "delta-scratch",
]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("peers") / "run.json"
    rows = [f"--row={name}" for name in ROWS]
    spec = machine.open_device("opencl").spec
    done = machine.python(
        "tools/bench_peers.py", "--backend", spec, "--small", "--seconds=0", "--json", path, *rows
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(path.read_text())


def test_the_peers_agree_and_the_report_can_be_published(report):
    assert [row["name"] for row in report["rows"]] == ROWS
    assert all(figure["value"] is not None for row in report["rows"] for figure in row["linattn"].values())
    peers = [figure for row in report["rows"] for figure in row["peers"].values()]
    assert len(peers) == 4 and all(0 < peer["difference"] < 2e-5 and peer["value"] > 0 for peer in peers)
    with pytest.raises(ValueError, match="--small"):
        records.rows_of(report)
    table = tables.layers([row for _, row in records.rows_of(report | {"small": False})])
    assert "| Delta layer, decode |" in table and "onnxruntime" in table


@pytest.mark.parametrize("seconds", ["nan", "inf", "-1"])
def test_seconds_are_finite_and_not_negative(seconds):
    done = CliRunner().invoke(bench_peers.main, ["--list", f"--seconds={seconds}"])
    assert done.exit_code == 2 and "--seconds" in done.stderr


def test_a_failing_row_or_a_crash_does_not_end_the_run():
    good, bad = (Attention(tokens=4, q_heads=2, kv_heads=1, head=head) for head in (16, 1000))
    rows = [Row(str(n), "", each, metric="call") for n, each in enumerate([bad, good, good])]
    contest = Contest(["numpy"], rows, gpu=False, seconds=0)
    try:
        failed = contest.run(rows[0])
        contest._workers["numpy"]._process.kill()
        crashed, last = contest.run(rows[1]), contest.run(rows[2])
    finally:
        contest.close()
    assert "InputError" in failed["linattn"]["numpy"]["failure"]
    assert "process ended" in crashed["linattn"]["numpy"]["failure"]
    assert last["linattn"]["numpy"]["value"] > 0
