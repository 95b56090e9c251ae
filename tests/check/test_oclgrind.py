"""The OpenCL kernels under Oclgrind, which finds races and stray accesses."""

import machine
import pytest

from linattn.runtime.kernel import KERNELS


@pytest.fixture
def oclgrind(tmp_path):
    """Runs kernels under Oclgrind. Returns the process and the findings."""
    log = tmp_path / "oclgrind.log"
    under = [machine.tool("oclgrind"), "--data-races", "--uniform-writes", "--max-errors", "5", "--log", log]
    under += ["--local-mem-size", "65536"]  # NVIDIA's 48 KiB, and room for ptx_in_c.py

    def run(family, *ops):
        # Oclgrind cannot interpret what its compiler makes of the vector kernels when it optimises.
        options = ["--build-options", "-cl-opt-disable -Dalways_inline=noinline"] * (family == "cpu")
        script, env = machine.ROOT / "tests/under_oclgrind.py", {"PYOPENCL_NO_CACHE": "1"}
        return machine.python(script, family, *ops, env=env, under=under + options), log.read_text()

    return run


@pytest.mark.parametrize(("family", "needs"), [("gpu", set()), ("cpu", {"cpu"})])
def test_oclgrind_finds_no_race_and_no_stray_access(oclgrind, family, needs):
    done, findings = oclgrind(family)
    assert not findings, findings
    assert done.returncode == 0, done.stderr
    runnable = {
        name
        for name, kernel in KERNELS.items()
        if needs in (kernel.needs, kernel.uses) and "probe" not in name
    } - {name for name, kernel in KERNELS.items() if kernel.needs - needs}
    # Only float16 products launch linear_prepare, and the test of NVIDIA's instructions runs those.
    assert set(done.stdout.split()) == runnable - {"linear_prepare"}


@pytest.mark.parametrize("lanes", [32, 64])
def test_subgroups_wider_than_any_driver_here_give_the_same_result(oclgrind, lanes):
    done, findings = oclgrind(lanes)
    assert not findings, findings
    assert done.returncode == 0, done.stderr
    shuffling = {name for name, x in KERNELS.items() if x.needs | x.uses == {"subgroup"}}
    assert set(done.stdout.split()) == shuffling


def test_the_products_for_nvidias_instructions_are_right(oclgrind):
    done, findings = oclgrind("nvidia")
    assert not findings, findings
    assert done.returncode == 0, done.stderr
    assert {"linear_direct", "linear_dots", "linear_packed", "linear_prepare"} <= set(done.stdout.split())
    assert {"attention_direct", "attention_thirds", "attention_warpgroup"} <= set(done.stdout.split())


@pytest.mark.parametrize(
    ("fault", "finding"),
    [("ST(result, 0, 0.0f);", "data race"), ("squares.x += 0 * LD(x, first + p.width);", "Invalid read")],
)
def test_oclgrind_sees_a_planted_fault(oclgrind, plant, fault, finding):
    plant("l2_norm", "const float2 factors", f"{fault}\nconst float2 factors")
    assert finding in oclgrind("gpu", "l2_norm")[1]
