"""The tools behind the figures of docs/patching.md."""

import runpy

import machine
import pytest
import torch
from click.testing import CliRunner

from linattn.transformers import batch

SMALL = "--backend opencl --hidden 32 --intermediate 32 --tokens 8 --prefills 2 --decodes 2 --steps 1"


def invoke(tool, arguments):
    machine.open_device("opencl")
    main = runpy.run_path(str(machine.ROOT / "tools" / tool))["main"]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines() if line.startswith("| ")]
    return result.exit_code, rows[1:]


@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_benchmark_gives_rates_and_fails_if_the_models_disagree(is_faulty, monkeypatch):
    if is_faulty:
        monkeypatch.setattr(batch, "to_tensor", lambda array: -torch.from_numpy(array))
    status, rows = invoke("bench_model.py", SMALL)
    assert status == is_faulty
    assert [row[0] for row in rows] == ["prefill of 8", "decode after 8"]
    assert all(float(rate) > 0 for row in rows for rate in row[1:3])


def test_a_narrower_cache_format_has_the_larger_error():
    status, rows = invoke("logit_error.py", "--backend opencl --tokens 16")
    errors = {keys: float(error) for keys, values, error, *_ in rows if keys == values}
    assert status == 0
    assert errors["float32"] < 2e-5 < errors["float16"] < errors["int8"] < errors["fp8"] < 0.2
