"""Run by test_oclgrind.py under Oclgrind: takes each OpenCL kernel through one case. Prints their names.

The first argument is "gpu", "cpu", a number of lanes for the kernels that use subgroups, or "nvidia"
for the products and attention kernels that no other device here would choose.
"""

import dataclasses
import sys

import ptx_in_c
from attention_support import draw
from check_cases import cases_by_size
from delta_data import rule_inputs

import linattn
from linattn.accuracy import relative_error
from linattn.check.case import Case, LateNanCase, StatefulCase
from linattn.check.cases import CASES
from linattn.check.cases.decoder import experts_case
from linattn.check.trial import announce
from linattn.check.variants import launches, variants
from linattn.dtypes import FLOAT16
from linattn.runtime import sources
from linattn.runtime.buffers import Buffer, Memory, Pool

# Heads that spread over all the lanes of a wide subgroup.
WIDE = [
    Case("attention", "wide", lambda _: draw(0, 1, 9, heads=2, kv_heads=1, d=512, dv=512)),
    Case("gated_delta_rule", "wide", lambda _: rule_inputs(T=3, Hv=1, K=256), {"mode": "recurrent"}),
]

# A prompt without a cache, one with a decode on either side of a page's end, and a block of float32 keys.
ON_NVIDIA = [
    Case("attention", "in-place", lambda _: draw(0, 18, heads=8, kv_heads=2, d=64, dv=64, dtype=FLOAT16)),
    StatefulCase(
        "attention",
        "half",
        lambda _: draw(0, 65, heads=2, kv_heads=1, d=64, dv=64, dtype=FLOAT16),
        {"window": 40},
        steps=(63, 1, 1),
    ),
    LateNanCase("attention", "thirds", lambda _: draw(0, 9, heads=2, kv_heads=1, dv=16), {"causal": True}),
]

# The check's wider weights take Oclgrind a minute.
NARROW = [
    experts_case("narrow-one", 1, apart=True, width=64, format="q8_0", normalize=False),
    experts_case("narrow-many", 70, width=64, format="q8_0"),
]


def fewer_columns(case):
    inputs = case.inputs()
    return dataclasses.replace(case, make=lambda _: inputs | {"weight": inputs["weight"][:40]})


class ExactPool(Pool):
    """Allocates what is asked for and no more, so that Oclgrind sees a stray access of one byte."""

    def take(self, nbytes, exact=False, on_host=False):
        size = max(nbytes, 4)
        return Buffer(Memory.new(self.driver.allocate(size), size), 0, nbytes, recurs=False)


def assert_right(case, device):
    inputs = case.inputs()
    outputs, tolerance = case.run(inputs, device), announce(case, "", device).tolerance
    expected = case.expected(inputs, outputs)
    for name, output in outputs.items():
        assert relative_error(output, expected[name]) <= case.tolerances().get(name, tolerance), case.name


def as_nvidia(device):
    sources.opencl_source = ptx_in_c.opencl_source
    features = frozenset({"subgroup", "matrix", "dot"})
    device = device.variant(
        {"linear_cores": 1},
        vendor="nvidia",
        features=features,
        subgroup_size=32,
        matrix_tile=16,
        max_shared_bytes=48 * 1024,
    )
    plain = device.variant(features=frozenset({"half"}))
    named = {f"{case.op}/{case.name}": case for case in CASES}
    named["linear/half-f16"] = fewer_columns(named["linear/half-f16"])
    linear = ("rounded-q6_k", "half-f16", "split-fused", "many-mixing")
    runs = [(named[f"linear/{name}"], device) for name in linear]
    runs += [(named[name], plain) for name in ("linear/many-mixing",)]
    hopper = device.variant({"attention_matrix_thirds": 1}, features=features | {"bfloat", "warpgroup"})
    runs += [(case, hopper) for case in ON_NVIDIA]
    for case, form in runs:
        assert_right(case, form)
    print(*{x.kernel.name for case, form in runs for x in launches(case, case.inputs(), form)})


def main(family, *ops):
    device = linattn.device("opencl:oclgrind")
    device.runtime.pool = ExactPool(device.runtime.driver)
    if family == "nvidia":
        return as_nvidia(device)
    features = frozenset({"gpu": [], "cpu": ["cpu"]}.get(family, ["subgroup"]))
    device = device.variant(features=features)
    if family.isdecimal():
        device = device.variant(subgroup_size=int(family))
        sources.opencl_source = ptx_in_c.opencl_source
    smallest_first = cases_by_size(ops, NARROW)
    seen = set()
    for form in variants(device).values():
        for case, inputs in smallest_first if form.caps.features == features else ():
            if new := {x.kernel for x in launches(case, inputs, form) if x.features == features} - seen:
                seen |= new
                assert_right(case, form)
    for case in WIDE if family.isdecimal() else ():
        assert_right(case, device)
    print(*(kernel.name for kernel in seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
