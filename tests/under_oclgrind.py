"""Run by test_sanitizers.py under Oclgrind: takes each OpenCL kernel through one case. Prints their names."""

import sys

import linattn
from linattn.accuracy import relative_error
from linattn.check.cases import CASES
from linattn.check.variants import launches, variants
from linattn.executor.memory import Buffer, Memory, Pool


class ExactPool(Pool):
    """Allocates what is asked for and no more, so that Oclgrind sees a stray access of one byte."""

    def take(self, nbytes, reuse=True):
        size = max(nbytes, 4)
        return Buffer(Memory.new(self.driver.allocate(size), size), 0, nbytes, None, False)


def main(family, *ops):
    device = linattn.device("opencl:oclgrind")
    device.runtime.pool = ExactPool(device.runtime.driver)
    forms = [device.variant(features=frozenset({"cpu"}))] if family == "cpu" else variants(device).values()
    cases = {case: case.inputs() for case in CASES if not case.full and (case.op in ops or not ops)}
    smallest_first = sorted(cases, key=lambda case: sum(x.size for x in cases[case].values()))
    seen = set()
    for form in forms:
        for case in smallest_first:
            inputs = cases[case]
            kernels = {launch.kernel for launch in launches(case, inputs, form)}
            new = {kernel for kernel in kernels - seen if (family == "cpu") == ("cpu" in kernel.needs)}
            if new:
                seen |= new
                outputs = case.run(inputs, form)
                expected = case.expected(inputs, outputs)
                assert all(relative_error(outputs[name], expected[name]) < 5e-2 for name in outputs), (
                    case.name
                )
    print(*(kernel.name for kernel in seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
