"""linattn-check as a user runs it: what it reports on sound kernels, on planted faults and on bad input."""

import json
import os
import pty
import shlex
import subprocess
import sys

import machine
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

import linattn
from linattn.cli.check import main
from linattn.dtypes import BFLOAT16


def check(line, env=None):
    """Runs the command here. Its workers are processes of their own, as always."""
    return CliRunner().invoke(main, shlex.split(line), env=env, catch_exceptions=False)


def report(line, code):
    done = check(line + " --json")
    assert done.exit_code == code, done.output
    found = json.loads(done.stdout, parse_constant=pytest.fail)
    assert found["ok"] is (code == 0)
    return found


@pytest.mark.parametrize(
    ("store", "sign"),
    [
        ("ST(Vn, index ^ 1,", "of its buffer Vn"),
        ("if (index != 37) ST(Vn, index,", "element 37 of its buffer Vn"),
    ],
    ids=["wrong index", "unwritten output"],
)
def test_a_faulty_stage_is_named_inside_its_layer(api, plant, store, sign):
    plant("chunk_vnew", "ST(Vn, index,", store, api.backend)
    found = report(f"--backend {api.spec} --op gated_delta_rule --case staged", 1)
    (result,) = found["results"]
    assert (result["ok"], result["status"], result["stage"]) == (False, "mismatch", "chunk_vnew")
    assert sign in result["message"]


def test_a_write_past_the_end_is_caught_though_every_output_is_right(api, plant):
    stray = "if (GLOBAL_ID == 0) ST(result, p.items * p.width + 7, LD(x, p.items * p.width));\n"
    plant("l2_norm", "float2 squares =", stray + "float2 squares =", api.backend)
    (result,) = report(f"--backend {api.spec} --op l2_norm", 1)["results"]
    assert result["error"] < result["tolerance"]
    assert result["stage"] == "l2_norm"
    assert "bytes past the end of its buffer result" in result["message"]


def test_a_fault_in_a_fused_kernel_is_named(plant):
    plant("delta_step", "factor * by_query)", "1.01f * factor * by_query)", "vulkan")
    (result,) = report("--backend vulkan --op linear_attention --case generate", 1)["results"]
    assert "delta_step" in result["stage"]
    assert result["index"][1] >= 20  # a token after the prompt


def test_the_text_gives_the_worst_index_and_a_command_that_fails_again(plant):
    plant("l2_norm", "* factors.y)", "* (GLOBAL_ID == 5 && i == 9 ? 99.0f : factors.y))")
    done = check("--backend opencl --op l2_norm --op conv_silu")
    assert done.exit_code == 1
    facts = dict(
        line.strip().split(":", 1)
        for line in done.stdout.splitlines()
        if line.startswith("  ") and ":" in line
    )
    assert facts["stage"].strip() == "l2_norm"
    assert "out[0, 2, 1, 9] is" in facts["what"]
    assert "1 of 2 cases agree" in done.stdout
    (again,) = report(facts["reproduce"].strip().removeprefix("linattn-check"), 1)["results"]
    assert again["index"] == [0, 2, 1, 9]


def test_after_a_crash_the_other_cases_and_devices_still_run(plant):
    plant("conv_silu", "KERNEL {", "KERNEL { __builtin_trap();")
    results = report("--backend opencl --backend numpy --op conv_silu --op l2_norm", 2)["results"]
    assert [result["status"] for result in results] == ["error", "ok", "ok", "ok"]
    assert "crashed (SIG" in results[0]["message"]
    assert results[0]["stage"] == "conv_silu"


def test_after_a_hang_the_other_devices_still_run(plant):
    plant("conv_silu", "KERNEL {", "KERNEL { for (volatile int ever = 1; ever;) {}")
    found = report("--backend opencl --backend numpy --op conv_silu --op l2_norm --timeout 3", 2)
    assert [result["status"] for result in found["results"]] == ["error", "ok", "ok"]
    assert "no answer in 3 s" in found["results"][0]["message"]
    assert "were not run" in found["problems"][0]


def test_a_kernel_that_does_not_compile_is_reported_with_the_compilers_words(plant):
    plant("l2_norm", "norm_factors(", "no_such_function(")
    (result,) = report("--backend opencl --op l2_norm", 2)["results"]
    assert "no_such_function" in result["message"]


def test_by_default_every_device_is_checked_and_json_names_the_drivers():
    found = report("--op l2_norm", 0)
    drivers = {device["spec"]: device["driver"] for device in found["devices"]}
    assert drivers == {info.spec: info.driver for info in linattn.devices()}
    assert {result["device"] for result in found["results"]} == set(drivers)
    assert all(result["error"] <= result["tolerance"] for result in found["results"])
    assert found["versions"]["numpy"] == np.__version__


def test_the_portable_kernels_group_rows_by_expert(api):
    (result,) = report(f"--backend {api.spec} --op experts --case many/portable", 0)["results"]
    assert "experts_group" in result["kernels"]


@pytest.mark.parametrize("case", ["one", "groups-without-gate"])
def test_the_portable_router_takes_fewer_experts_than_invocations(api, case):
    (result,) = report(f"--backend {api.spec} --op experts --case {case}/portable", 0)["results"]
    assert "experts_route" in result["kernels"]


def test_the_portable_backward_pass_writes_nothing_past_a_short_chunk(api):
    case = "--op gated_delta_rule_backward --case channel-gates/portable"
    (result,) = report(f"--backend {api.spec} {case}", 0)["results"]
    assert "delta_back_chunks" in result["kernels"]


def test_the_portable_rope_writes_nothing_past_a_narrow_head(api):
    (result,) = report(f"--backend {api.spec} --op rope --case interleaved-odd/portable", 0)["results"]
    assert "rope" in result["kernels"]


def test_auto_is_the_device_that_run_would_take():
    assert [device["spec"] for device in report("--backend auto --list", 0)["devices"]] == [
        linattn.device().spec
    ]


def test_the_list_shows_capabilities(api):
    done = check(f"--list --backend {api.spec}")
    assert done.exit_code == 0
    assert api.name in done.stdout
    assert f"{api.caps.max_shared_bytes // 1024} KiB" in done.stdout


def test_with_no_driver_it_says_what_to_install(no_drivers):
    listing = check("--list", env=no_drivers)
    assert listing.exit_code == 0
    assert "pocl" in listing.stdout and "mesa-vulkan-drivers" in listing.stdout
    checking = check("--op l2_norm", env=no_drivers)
    assert checking.exit_code == 2
    assert "pocl" in checking.stdout


def test_a_terminal_gets_colour_and_a_bar_and_a_pipe_neither():
    arguments = [sys.executable, "-m", "linattn.cli.check", "--backend", "numpy", "--op", "l2_norm"]
    env = {name: value for name, value in os.environ.items() if "COLOR" not in name} | {"TERM": "xterm"}
    ours, theirs = pty.openpty()
    with subprocess.Popen(arguments, stdout=theirs, stderr=theirs, env=env, cwd=machine.ROOT):
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):  # the child closes it
            while chunk := terminal.read(4096):
                shown += chunk
    assert b"\x1b[32mok" in shown and "━".encode() in shown
    piped = subprocess.run(arguments, capture_output=True, text=True, env=env, cwd=machine.ROOT)
    assert piped.stdout.isascii() and "\x1b" not in piped.stdout and not piped.stderr
    assert ["l2_norm", "f32", "2.0e-05", "ok"] in [
        row[:2] + row[3:] for row in map(str.split, piped.stdout.splitlines())
    ]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--backend cuda", "backend is 'cuda'"),
        ("--backend opencl:99", "opencl:99"),
        ("--op softmax", "'softmax' is not one of"),
        ("--backend numpy --case nothing", "no such case"),
        ("--param scale=1", "--param needs --inputs"),
    ],
)
def test_bad_arguments_exit_with_2(line, complaint):
    done = check(line)
    assert done.exit_code == 2
    assert complaint in done.output


def test_inputs_from_an_npz_choose_their_op_and_bring_their_parameters(tmp_path):
    machine.open_device("opencl")
    rng = np.random.default_rng(0)
    gates = {"g": -rng.random((1, 9, 2)), "beta": rng.random((1, 9, 2))}
    layer = {"qkv": rng.normal(size=(1, 9, 128)), "conv_weight": rng.normal(size=(128, 4))}
    np.savez(tmp_path / "layer.npz", **layer, **gates, num_k_heads=1)
    line = f"--backend opencl --backend numpy --inputs {tmp_path}/layer.npz"
    assert "needs the parameter head_k_dim" in report(line, 2)["problems"][0]
    results = report(line + " --param head_k_dim=32", 0)["results"]
    assert {(result["op"], result["device"][:5]) for result in results} == {
        ("linear_attention", "openc"),
        ("linear_attention", "numpy"),
    }
    assert all(0 < result["error"] < 2e-5 for result in results)


def test_inputs_from_safetensors_keep_bfloat16(tmp_path):
    x = np.random.default_rng(0).normal(size=(1, 5, 2, 32)).astype(BFLOAT16)
    save_file({"q": x, "k": x, "v": x}, tmp_path / "qkv.safetensors")
    line = f"--backend numpy --op attention --inputs {tmp_path}/qkv.safetensors --param causal=true"
    (result,) = report(line, 0)["results"]
    assert result["tolerance"] == 1e-2


class Tripwire:
    """Makes a folder if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_inputs_are_never_unpickled(tmp_path):
    np.savez(tmp_path / "pickled.npz", x=np.array([Tripwire(tmp_path / "unpickled")], object))
    assert "cannot be read" in report(f"--inputs {tmp_path}/pickled.npz", 2)["problems"][0]
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("name", ["missing.npz", "text.npz", "text.safetensors", "text.pt", "other.npz"])
def test_an_unusable_file_is_refused_by_name(tmp_path, name):
    if name.startswith("text"):
        (tmp_path / name).write_text("not arrays")
    np.savez(tmp_path / "other.npz", weights=np.ones(3))
    (problem,) = report(f"--inputs {tmp_path / name}", 2)["problems"]
    assert name in problem
