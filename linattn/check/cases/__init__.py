"""The cases of `linattn-check`.

Each distinct head size and type compiles its kernels again, so the default cases share a few. They
are small, but cross a tile, chunk or page boundary and end inside another. Stages come before the
layers that are made of them.
"""

from linattn.check.cases import attention, backward, decoder, elementwise, recurrent

CASES = [*recurrent.CASES, *backward.CASES, *attention.CASES, *decoder.CASES, *elementwise.CASES]
