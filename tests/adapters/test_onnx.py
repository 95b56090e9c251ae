"""The conformance cases of the `onnx` package, judged by its own comparison and tolerances."""

import importlib
from collections import Counter

import onnx
import onnx_adapter
import pytest
from onnx.backend.test.case import node as node_cases
from onnx.backend.test.runner import Runner

ADAPTERS = {
    "LinearAttention": onnx_adapter.linear_attention,
    "CausalConvWithState": onnx_adapter.causal_conv_with_state,
    "Attention": onnx_adapter.attention,
}
SCORES = 3  # the place of Attention's debugging output, which a fused kernel never forms


def load_cases():
    """Importing a module generates its cases. `collect_testcases` would generate every operator's."""
    for adapter in ADAPTERS.values():
        importlib.import_module(f"{node_cases.__name__}.{adapter.__name__}")
    return [
        case
        for case in node_cases._NodeTestCases
        if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in ADAPTERS
    ]


CASES = load_cases()


def test_every_case_is_found():
    """docs/conversions.md gives these counts. No case is left out."""
    counts = Counter(case.model.graph.node[0].op_type for case in CASES)
    assert counts == {"LinearAttention": 25, "CausalConvWithState": 17, "Attention": 93}


def attribute(proto):
    value = onnx.helper.get_attribute_value(proto)
    return value.decode() if isinstance(value, bytes) else value


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.removeprefix("test_"))
def test_conformance(api, case):
    (node,) = case.model.graph.node
    ((inputs, expected),) = case.data_sets
    given = iter(inputs)
    results = ADAPTERS[node.op_type](
        api,
        *(next(given) if name else None for name in node.input),
        outputs=len(node.output),
        **{each.name: attribute(each) for each in node.attribute},
    )
    places = [place for place, name in enumerate(node.output) if name]
    wanted = {place: x for place, x in zip(places, expected, strict=True) if place != SCORES}
    Runner.assert_similar_outputs(
        list(wanted.values()), [results[place] for place in wanted], case.rtol, case.atol
    )
