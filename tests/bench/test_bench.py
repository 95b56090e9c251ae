"""linattn-bench: its figures, its refusal to time a wrong result, and the tuner. Nothing here is timed."""

import dataclasses
import itertools
import json
import math

import machine
import numpy as np
import pytest
from click.testing import CliRunner

import linattn
from linattn.bench import catalogue, limits, steps, timing
from linattn.bench.timing import Bench
from linattn.bench.workloads import Attention, DeltaLayer, DeltaRule, Linear, Mamba2, ShortConv
from linattn.cli.bench import main
from linattn.runtime import tuning

DELTA = {"k_heads": 2, "v_heads": 4, "head": 16}
HEADS = {"q_heads": 4, "kv_heads": 2, "head": 16}
SMALL = [
    DeltaLayer(tokens=70, **DELTA),
    DeltaLayer(tokens=70, packed=5, **DELTA),
    DeltaLayer(batch=3, past=4, history=8, **DELTA),
    DeltaRule(np.dtype(np.float16), past=4, **DELTA),
    ShortConv(tokens=9, past=2, channels=8),
    Attention(tokens=200, **HEADS),
    Attention(tokens=70, packed=5, **HEADS),
    Attention(tokens=3, past=70, **HEADS),
    Attention(past=70, cache_format="int8", **HEADS),
    Linear(tokens=3, columns=40, depth=256, format="q4_k"),
    Mamba2(tokens=5, past=4, groups=2, v_heads=4, head=8, state=16),
]


def bench(*arguments):
    return CliRunner().invoke(main, [*arguments, "--seconds", "0"], catch_exceptions=False)


@pytest.fixture
def cheap_limits(monkeypatch):
    monkeypatch.setattr(limits, "measure", lambda _: limits.Limits(1e10, 1e11, None))


def plant(monkeypatch, is_faulty):
    """Makes results 1% too large, in the calls that `is_faulty(workload, device)` picks."""
    first_result = Bench._first_result

    def faulty(self):
        return first_result(self) * (1.01 if is_faulty(self.workload, self.device) else 1)

    monkeypatch.setattr(Bench, "_first_result", faulty)


@pytest.mark.parametrize("workload", SMALL, ids=str)
def test_a_workload_passes_a_right_result_and_fails_a_wrong_one(workload, monkeypatch):
    monkeypatch.setattr(timing, "copies", lambda _: 3)
    device = linattn.device("numpy")
    right = Bench(workload, device)
    assert right.ok and Bench(workload, device, resident=False).ok
    assert min(right.device_times(0) + right.wall_times(0)) > 0
    if isinstance(workload, Attention) and workload.past:
        assert right.first.state.lengths == (workload.past,)
    plant(monkeypatch, lambda *_: True)
    assert not Bench(workload, device).ok


def test_an_output_that_is_not_written_fails(monkeypatch):
    monkeypatch.setattr("linattn.api.recording.Recording.replay", lambda _: None)
    assert Bench(SMALL[0], linattn.device("numpy")).error == math.inf


def test_timed_calls_have_data_of_their_own_and_never_overlap(monkeypatch):
    device, seen = linattn.device("numpy"), []
    monkeypatch.setattr(device.runtime.driver, "time", lambda dispatches, _: seen.append(dispatches) or [1.0])
    monkeypatch.setattr(timing.Instance, "wall_seconds", lambda _: 1e-6)
    count = timing.copies(SMALL[4].nbytes)
    assert Bench(SMALL[4], device).device_times(0) == [1 / count] * 3
    assert len({id(dispatch.bindings[0][0]) for dispatch in seen[0]}) >= count > 1
    assert all(dispatch.barrier for dispatch in seen[0][1:])


def test_every_tuning_parameter_names_workloads_that_exist():
    names = catalogue.workloads(catalogue.GPU).keys()
    assert set(catalogue.DEFAULT) <= names
    assert {knob.name: set(knob.workloads) - names for knob in tuning.KNOBS.values()} == {
        name: set() for name in tuning.KNOBS
    }


def test_the_command_sets_times_against_measured_limits(api):
    done = bench("--backend", api.spec, "--op", "short_conv", "--kernels", "--json")
    report = json.loads(done.output)
    assert done.exit_code == 0 and report["ok"]
    (about,) = report["devices"]
    assert [result["workload"] for result in report["results"]] == ["conv-prefill-f32", "conv-decode"]
    for result in report["results"]:
        shares = result["gb_per_s"] / about["copy_gb_per_s"], result["gflop_per_s"] / about["fma_gflop_per_s"]
        assert result["share"] == pytest.approx(max(shares)) and result["share"] > 0
        assert result["error"] <= result["tolerance"] and "short_conv" in result["kernels_ms"]


def test_a_wrong_result_gets_no_time(monkeypatch, cheap_limits):
    plant(monkeypatch, lambda workload, _: workload.past)
    done = bench("--backend", "numpy", "--op", "short_conv")
    prefill, decode = (line for line in done.output.splitlines() if line.startswith("conv-"))
    assert done.exit_code == 1 and "memory" in prefill and "FAILED: wrong result" in decode


@pytest.mark.parametrize(
    "arguments",
    [
        "--op softmax",
        "--workload none*",
        "--backend metal",
        "--backend numpy:7",
        "--set x=1",
        "--op attention --workload conv*",
    ],
)
def test_bad_arguments_are_named(arguments):
    done = bench(*arguments.split())
    assert done.exit_code == 2 and arguments.split()[-1].removesuffix("=1") in done.output


@pytest.mark.parametrize("seconds", ["nan", "inf", "-1"])
def test_seconds_are_finite_and_not_negative(seconds):
    done = CliRunner().invoke(main, ["--list", f"--seconds={seconds}"])
    assert done.exit_code == 2 and "--seconds" in done.stderr


STEADY, WIDE = [1.0, 1.01, 0.99, 1.0, 30.0], [1.0, 1.5, 0.7, 1.0, 2.0]


@pytest.mark.parametrize(
    ("on_device", "calls", "share", "reasons"),
    [
        (STEADY, STEADY, 0.99, []),
        (WIDE, STEADY, 0.5, ["device ms: the middle half of 5 samples spans 50%"]),
        (STEADY, WIDE, 0.5, ["call ms: the middle half"]),
        (STEADY, STEADY, 1.06, ["device ms: 106.0% of the limit"]),
    ],
)
def test_a_noisy_figure_is_marked(on_device, calls, share, reasons, monkeypatch):
    monkeypatch.setattr(Bench, "device_times", lambda *_: on_device)
    monkeypatch.setattr(Bench, "wall_times", lambda *_: calls)
    nbytes = catalogue.workloads(catalogue.SOFTWARE)["conv-decode"].nbytes
    monkeypatch.setattr(limits, "measure", lambda _: limits.Limits(nbytes / share, 1e11, None))
    arguments = "--backend=numpy", "--workload=conv-decode"
    table, report = bench(*arguments), json.loads(bench(*arguments, "--json").output)
    assert table.exit_code == 0 and report["ok"]
    assert report["noisy"] == ("NOISY" in table.output) == bool(reasons)
    for reason, given in zip(reasons, report["results"][0]["noise"], strict=True):
        assert given.startswith(reason) and f"NOISY {given}" in table.output


def test_a_noisy_limit_is_marked(monkeypatch):
    samples = iter([WIDE, STEADY])
    monkeypatch.setattr(limits, "repeat", lambda *_: next(samples))
    monkeypatch.setattr(limits, "COLD_BYTES", 1024)
    report = json.loads(bench("--backend=numpy", "--workload=conv-decode", "--json").output)
    (about,) = report["devices"]
    assert [reason.split(":")[0] for reason in about["noise"]] == ["copy"]
    assert about["copy_gb_per_s"] == pytest.approx(1024 / min(WIDE) / 1e9)


@pytest.mark.parametrize("drifts", [False, True])
def test_a_step_is_noisy_if_its_time_drifts_but_not_if_its_work_varies(drifts, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(
        steps, "stopwatch", lambda action: action() or 1 + (n := next(clock)) % 4 + n * drifts
    )
    monkeypatch.setattr(steps, "device_seconds", lambda _, action: action() or 0.0)
    monkeypatch.setattr(steps, "scale_for", lambda _: steps.Scale(4, 4, 2, 8))
    done = bench("--backend=numpy", "--step=reorder")
    assert done.exit_code == 0 and ("NOISY median ms" in done.output) == drifts


def test_tuning_stores_the_fastest_right_candidate(monkeypatch, tmp_path, cheap_limits):
    """2 is faster and right. 3 is faster still but wrong, 4 wrong only at odd lengths, 5 within the noise."""
    monkeypatch.setenv("LINATTN_CACHE_DIR", str(tmp_path))
    for name in list(tuning.KNOBS):
        monkeypatch.delitem(tuning.KNOBS, name)
    monkeypatch.setitem(tuning.KNOBS, "tile", None)  # so that the two below are taken out again
    monkeypatch.setitem(tuning.KNOBS, "unread", None)
    knob = tuning.Knob("tile", 1, (1, 2, 3, 4, 5), ("conv-prefill-f32",))
    tuning.Knob("unread", 1, (1, 2), knob.workloads)
    small = {"conv-prefill-f32": dataclasses.replace(SMALL[4], tokens=32)}
    monkeypatch.setattr(catalogue, "workloads", lambda _: small)
    times = {1: 1.0, 2: 0.8, 3: 0.1, 4: 0.2, 5: 0.79}

    def samples(self, _):
        value = self.device.knob(knob)
        return [times[value] * x for x in (WIDE if value == 5 else STEADY)]

    monkeypatch.setattr(Bench, "device_times", samples)
    plant(monkeypatch, lambda w, device: device.knob(knob) == 3 or (device.knob(knob) == 4 and w.tokens % 2))

    report = json.loads(
        bench("--backend", "numpy", "--workload", "conv-prefill-f32", "--tune", "--json").output
    )
    trials = report["devices"][0]["tuning"]["trials"]
    assert [trial["value"] for trial in trials if trial["noise"]] == [5] and report["noisy"]
    verdicts = [trial["verdict"].split(":")[0] for trial in trials]
    assert verdicts == ["in force", "faster", "rejected", "rejected", "not faster"]
    assert report["results"][0]["device_ms"] == 800
    device = linattn.device("numpy")
    assert tuning.load(device.info, device.caps)["tile"] == 2


@pytest.mark.parametrize("name", steps.STEPS)
def test_a_step_of_a_model_is_timed_only_if_it_is_right(name, monkeypatch):
    device, scale = machine.open_device("opencl"), steps.Scale(4, 24, 3, 4)
    result = steps.measure(name, device, scale)
    assert result["ok"] and result["mean_ms"] > 0 and (result["device_ms"] > 0) == (name != "reorder")
    monkeypatch.setattr(linattn.ModelState, "rewind", lambda *_: None)
    monkeypatch.setattr(linattn.ModelState, "select", lambda *_: None)
    if name in ("verify", "reorder"):
        assert "wrong result" in steps.measure(name, device, scale)["failure"]
