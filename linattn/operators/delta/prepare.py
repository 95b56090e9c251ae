"""The pass that convolves and normalises q, k and v for the GPU prefill kernels."""

from __future__ import annotations

from linattn import dtypes
from linattn.integers import ceil_div, power_of_two, round_up
from linattn.operators.conv.launches import INPUT_BUFFERS, INPUT_CONSTANTS, INPUT_INTS
from linattn.operators.delta.rule import Rule
from linattn.operators.journal import JOURNAL_INTS, journal_arguments
from linattn.operators.slabs import Slab
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor

PREPARE = Kernel(
    "delta_prepare",
    reads=f"{INPUT_BUFFERS} conv_weight conv_bias k v spans",
    writes="prepared factors next_state journal",
    ints=f"{INPUT_INTS} key_heads heads {JOURNAL_INTS}",
    constants=f"{INPUT_CONSTANTS} K V KP VP NORM CHUNK LANES RUN",
    shared={"partial": ("float", "CHUNK * (LANES + 1)"), "multipliers": ("float", "CHUNK")},
)

# Tokens that an invocation convolves: more re-read fewer inputs, and take more registers.
RUN = 8


def _widths(rule: Rule, multiple: int) -> tuple[int, int]:
    """Of a prepared key and value. For matrix units keys are padded to a multiple, and values left out."""
    return round_up(rule.K, multiple), rule.V if multiple == 1 else 0


def stride(rule: Rule, multiple: int = 1) -> int:
    """The elements of one prepared token."""
    key, value = _widths(rule, multiple)
    return 2 * rule.key_heads * key + rule.heads * value


def _geometry(device: Device, rule: Rule, chunk: int, multiple: int) -> tuple[int, dict[str, int]]:
    padded_key, padded_value = _widths(rule, multiple)
    lanes = power_of_two(ceil_div(max(padded_key, padded_value), 4))
    group = max(chunk, lanes, device.group_size(max(1, chunk * lanes // RUN)))
    shape = {
        "KP": padded_key,
        "VP": padded_value,
        "CHUNK": chunk,
        "LANES": lanes,
        "RUN": chunk * lanes // group,
    }
    return group, shape


def fits(device: Device, rule: Rule, chunk: int, multiple: int = 1) -> bool:
    group, shape = _geometry(device, rule, chunk, multiple)
    return device.fits(PREPARE, group, **shape)


def add_prepare(
    graph: Graph, rule: Rule, slab: Slab, chunk: int, multiple: int = 1
) -> tuple[Tensor, Tensor | None]:
    """Prepares the chunks that are the slab's second list. Returns their rows and factors.

    With a `multiple`, the rows are for matrix units: only q and k, padded, in float16, and with factors.
    """
    all_heads, tokens = 2 * rule.key_heads + rule.heads * (multiple == 1), max(1, slab.sizes[1]) * chunk
    rows = graph.scratch(dtypes.FLOAT16 if multiple > 1 else dtypes.FLOAT32, tokens * stride(rule, multiple))
    factors = graph.scratch(dtypes.FLOAT32, tokens * all_heads) if multiple > 1 else None
    group, shape = _geometry(graph.device, rule, chunk, multiple)
    given = rule.inputs(slab) | journal_arguments(rule.journal, slab) | shape
    given |= {"spans": slab.spans(1), "prepared": rows, "factors": factors}
    graph.launch(PREPARE, slab.sizes[1] * all_heads, group, 30.0 * rows.size, **given)
    return rows, factors
