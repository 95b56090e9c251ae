"""Without AVX-512, no CPU kernel hands a built-in function 512 bits; kernels/include/wide.h says why."""

import re

import machine
import pytest

import linattn
from linattn.check import variants
from linattn.check.cases import CASES
from linattn.runtime import sources

# A call through NARROW compiles only if its first argument and its result fit in 256 bits.
GUARD = """
#undef __AVX512F__
#define FITS(x) (void)sizeof(char[sizeof(((void)0, x)) <= 32 ? 1 : -1])
#define FIRST_OF(x, ...) x
#define NARROW_VOID(f, ...) (FITS(FIRST_OF(__VA_ARGS__, 0)), f(__VA_ARGS__))
#define NARROW(f, ...) (FITS(f(__VA_ARGS__)), NARROW_VOID(f, __VA_ARGS__))
"""
NOT_FUNCTIONS = {"if", "for", "while", "return", "defined", "sizeof", "aligned", "reqd_work_group_size"}


def guarded(code):
    code = re.sub(r"//.*", "", code)
    own = set(re.findall(r"(?:#define |\b(?:INLINE|APART|OVERLOADED) [\w *]*?)(\w+)\(", code))

    def guard(call):
        name = call[1]
        if name in own | NOT_FUNCTIONS or name.startswith("as_"):
            return call[0]
        return f"{'NARROW_VOID' if name.startswith(('vstore', 'barrier')) else 'NARROW'}({name}, "

    return GUARD + re.sub(r"\b([a-z]\w*)\(", guard, code)


@pytest.fixture(scope="module")
def pocl():
    device = machine.open_device("opencl")
    if "PoCL" not in device.info.handle.version or "x86_64" not in device.info.handle.version:
        pytest.skip("this concerns PoCL on x86 alone")
    return device


@pytest.fixture(scope="module")
def programs(pocl):
    """One program of each kernel that the check's cases launch and that has vectors of 16."""
    cases = [case for case in CASES if not case.full]
    launches = {x.kernel: x for case in cases for x in variants.launches(case, case.inputs(), pocl)}
    found = [sources.code(x.kernel, pocl.caps, x.constants, x.features) for x in launches.values()]
    return {program.name: program for program in found if "READ16" in program.body}


def compile_guarded(device, program, extra=""):
    device.runtime.driver.compile(program._replace(body=guarded(program.body + extra)))


def test_no_wide_vector_reaches_a_built_in_function(pocl, programs):
    assert {"delta_cpu_tokens", "delta_cpu_chunks", "attention_cpu"} <= set(programs)
    for program in programs.values():
        compile_guarded(pocl, program)


@pytest.mark.parametrize("call", ["fabs(x)", "vload16(0, at)", "vstore16(x, 0, at)"])
def test_a_wide_call_would_be_noticed(pocl, programs, call):
    planted = f"APART void planted(float16 x, float* at) {{ {call}; }}"
    with pytest.raises(linattn.BackendError, match="array size is negative"):
        compile_guarded(pocl, programs["delta_cpu_tokens"], planted)
