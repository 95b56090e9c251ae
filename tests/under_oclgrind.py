"""Run by test_oclgrind.py under Oclgrind: takes each OpenCL kernel through one case. Prints their names.

The first argument is "gpu", "cpu", or a number of lanes for the kernels that use subgroups.
"""

import re
import sys

from attention_support import draw
from delta_data import rule_inputs

import linattn
from linattn.accuracy import relative_error
from linattn.check.case import Case
from linattn.check.cases import CASES
from linattn.check.trial import announce
from linattn.check.variants import launches, variants
from linattn.runtime import sources
from linattn.runtime.buffers import Buffer, Memory, Pool

# Stands in for the PTX of opencl.h. Oclgrind reports a call that only some of a group make.
SHUFFLES = """
INLINE float exchanged(__local float* lanes, float x, int from) {
    lanes[LOCAL_ID] = x;
    BARRIER();
    x = from >= 0 && from < SUBGROUP ? lanes[LOCAL_ID / SUBGROUP * SUBGROUP + from] : NAN;
    BARRIER();
    return x;
}
#define shuffle_from(x, lane) exchanged(shuffled, x, lane)
#define shuffle_xor(x, mask) exchanged(shuffled, x, LOCAL_ID % SUBGROUP ^ (mask))
#define SUBGROUP_BARRIER() BARRIER()
"""

# Heads that spread over all the lanes of a wide subgroup.
WIDE = [
    Case("attention", "wide", lambda _: draw(0, 1, 9, heads=2, kv_heads=1, d=512, dv=512)),
    Case("gated_delta_rule", "wide", lambda _: rule_inputs(T=3, Hv=1, K=256), {"mode": "recurrent"}),
]


class ExactPool(Pool):
    """Allocates what is asked for and no more, so that Oclgrind sees a stray access of one byte."""

    def take(self, nbytes, exact=False):
        size = max(nbytes, 4)
        return Buffer(Memory.new(self.driver.allocate(size), size), 0, nbytes, recurs=False)


def with_shuffles_in_shared_memory(*arguments, source=sources.opencl_source):
    text = source(*arguments)
    for pattern, replacement in (
        (r"(?s)#ifdef HAS_SUBGROUP\n[^#]*shfl\.sync.*?#endif", SHUFFLES),
        (r"#define KERNEL_SHARED .*", r"\g<0> __local float shuffled[GROUP];"),
        (r"#define CONTEXT_PARAMETERS .*", r"\g<0>, __local float* shuffled"),
        (r"#define CONTEXT_ARGUMENTS .*", r"\g<0>, shuffled"),
    ):
        text, count = re.subn(pattern, replacement, text, count=1)
        assert count, pattern
    return text


def assert_right(case, device):
    inputs = case.inputs()
    outputs, tolerance = case.run(inputs, device), announce(case, "", device).tolerance
    expected = case.expected(inputs, outputs)
    for name, output in outputs.items():
        assert relative_error(output, expected[name]) <= case.tolerances().get(name, tolerance), case.name


def main(family, *ops):
    device = linattn.device("opencl:oclgrind")
    device.runtime.pool = ExactPool(device.runtime.driver)
    features = frozenset({"gpu": [], "cpu": ["cpu"]}.get(family, ["subgroup"]))
    device = device.variant(features=features)
    if family.isdecimal():
        device = device.variant(subgroup_size=int(family))
        sources.opencl_source = with_shuffles_in_shared_memory
    cases = {case: case.inputs() for case in CASES if not case.full and (case.op in ops or not ops)}
    smallest_first = sorted(cases, key=lambda case: sum(x.size for x in cases[case].values()))
    seen = set()
    for form in variants(device).values():
        for case in smallest_first if form.caps.features == features else ():
            inputs = cases[case]
            if new := {x.kernel for x in launches(case, inputs, form) if x.features == features} - seen:
                seen |= new
                assert_right(case, form)
    for case in WIDE if family.isdecimal() else ():
        assert_right(case, device)
    print(*(kernel.name for kernel in seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
