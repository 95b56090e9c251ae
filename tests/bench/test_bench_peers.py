"""The comparison with the peers, at small sizes, and the page that is written from it."""

import json
import shutil
import sys

import machine
import pytest

sys.path.insert(0, str(machine.ROOT / "tools"))

from peers.contest import Contest
from peers.rows import Row, Target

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


def test_the_peers_agree_and_every_target_is_judged(report):
    assert [row["name"] for row in report["rows"]] == ROWS
    assert all(target["holds"] is not None for row in report["rows"] for target in row["targets"])
    peers = [figure for row in report["rows"] for figure in row["peers"].values()]
    assert len(peers) == 4 and all(0 < peer["difference"] < 2e-5 and peer["value"] > 0 for peer in peers)


def test_the_page_is_written_from_a_report(report, tmp_path):
    shutil.copy(machine.ROOT / "docs/performance.md", tmp_path)
    command = ["tools/write_performance.py", "--docs", tmp_path, tmp_path / "run.json"]
    (tmp_path / "run.json").write_text(json.dumps(report))
    assert "--small" in machine.python(*command).stderr
    changed = json.loads(json.dumps(report)) | {"small": False}
    changed["rows"][0]["peers"]["onnxruntime"]["value"] = 12.345
    (tmp_path / "run.json").write_text(json.dumps(changed))
    assert machine.python(*command).returncode == 0
    assert "onnxruntime 12.3, PyTorch" in (tmp_path / "performance.md").read_text()
    assert "Delta layer, decode" in (tmp_path / "performance.svg").read_text()


def test_targets():
    each, one = Target("", 0.5, ("a", "b")), Target("", 2, slack=1.5)
    assert each.holds({"x": 1, "y": 2}, {"a": 9, "b": 4}) is True
    assert each.holds({"x": 1, "y": 2.1}, {"a": 9, "b": 4}) is False
    assert each.holds({"x": 1}, {"a": 9, "b": None}) is None
    assert [one.holds({"x": x, "y": y}, {}) for x, y in ((2, 3), (2, 3.1), (2.1, 2.1))] == [
        True,
        False,
        False,
    ]
    assert one.holds({"x": 1, "y": None}, {}) is None


def test_a_failing_row_or_a_crash_does_not_end_the_run():
    good, bad = (Attention(tokens=4, q_heads=2, kv_heads=1, head=head) for head in (16, 1000))
    rows = [
        Row(str(n), "", each, (Target("", 1e9),), metric="call") for n, each in enumerate([bad, good, good])
    ]
    contest = Contest(["numpy"], rows, gpu=False, seconds=0)
    try:
        failed = contest.run(rows[0])
        contest._workers["numpy"]._process.kill()
        crashed, last = contest.run(rows[1]), contest.run(rows[2])
    finally:
        contest.close()
    assert "InputError" in failed["linattn"]["numpy"]["failure"]
    assert "process ended" in crashed["linattn"]["numpy"]["failure"]
    assert [record["targets"][0]["holds"] for record in (failed, crashed, last)] == [None, None, True]
