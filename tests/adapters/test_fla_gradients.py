"""The gradients of `linattn.fla`, and the backward ops' references, against PyTorch's of plain formulas."""

import pytest
import torch
from test_fla import HV, H, K, V, layer, normal, recurrence

from linattn import fla
from linattn.operators.base import OPS


def gradients(function, inputs):
    leaves = {name: x.clone().requires_grad_() for name, x in inputs.items()}
    loss = sum((result * normal(*result.shape)).sum() for result in function(**leaves))
    return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))


def assert_same(ours, theirs, tolerance):
    for name, expected in theirs.items():
        assert ours[name].shape == expected.shape
        assert (ours[name].double() - expected).norm() <= tolerance * expected.norm(), name


def doubled(inputs):
    return {name: x.double() for name, x in inputs.items()}


def plain(q, k, **others):
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    out, states = recurrence(q, k, **others)
    return out, states[:, -1]


def ours(function, backend, **options):
    options |= {"output_final_state": True, "use_qk_l2norm_in_kernel": True, "backend": backend}
    return lambda **inputs: function(**inputs, **options)


def start(tokens=37, dtype=torch.float32):
    inputs = layer(tokens=tokens, dtype=dtype)
    return inputs | {"k": 3 * inputs["k"], "initial_state": normal(2, HV, K, V)}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 1e-2)])
def test_gradients_have_their_inputs_types(api, dtype, tolerance):
    inputs = start(dtype=dtype)
    found = gradients(ours(fla.chunk_gated_delta_rule, api), inputs)
    assert all(found[name].dtype == x.dtype for name, x in inputs.items())
    assert_same(found, gradients(plain, doubled(inputs)), tolerance)


def test_kda_with_activated_gates():
    def activated(g, beta, A_log, dt_bias, **others):
        gates = -A_log.exp()[:, None] * torch.nn.functional.softplus(g + dt_bias.reshape(HV, K))
        return plain(gk=gates, beta=beta.sigmoid(), **others)

    inputs = start() | {"g": normal(2, 37, HV, K), "A_log": normal(HV) - 3, "dt_bias": normal(HV * K)}
    function = ours(fla.chunk_kda, "numpy", use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True)
    assert_same(gradients(function, inputs), gradients(activated, doubled(inputs)), 2e-5)


def test_gates_for_rows_and_columns():
    inputs = start(9) | {"gk": -normal(2, 9, HV, K).abs(), "gv": -normal(2, 9, HV, V).abs()}
    function = ours(fla.fused_recurrent_gated_delta_rule, "numpy")
    assert_same(gradients(function, inputs), gradients(plain, doubled(inputs)), 2e-5)


def test_extreme_raw_gates_have_finite_gradients():
    inputs = start(5) | {"A_log": torch.tensor([-800.0, 0, 40, 800]), "g": 900 * normal(2, 5, HV)}
    function = ours(fla.chunk_gated_delta_rule, "numpy", use_gate_in_kernel=True)
    assert all(x.isfinite().all() for x in gradients(function, inputs).values())


@pytest.mark.parametrize("used", [0, 1])
def test_one_output_alone(used):
    inputs, function = start(), ours(fla.chunk_gated_delta_rule, "numpy", disable_recompute=True)
    found = gradients(lambda **x: [function(**x)[used]], inputs)
    del found["q"]  # the final state does not depend on it
    q = inputs.pop("q").double()
    assert_same(found, gradients(lambda **x: [plain(q, **x)[used]], doubled(inputs)), 2e-5)


@pytest.mark.parametrize("gates", [(HV,), (HV, K)])
def test_the_rules_reference(gates):
    inputs = doubled(start(70) | {"g": -normal(2, 70, *gates).abs() / 9})
    inputs["g"][:, 20, 0] = -torch.inf
    expected = gradients(lambda g, **x: plain(**x, **{"g" if g.ndim == 3 else "gk": g}), inputs)
    given = inputs | {"d_out": normal(2, 70, HV, V), "d_final_state": normal(2, HV, K, V)}
    assert given["q"].shape[2] == H < HV
    found = OPS["gated_delta_rule_backward"].reference(
        **{n: x.numpy() for n, x in given.items()}, use_qk_l2norm=True
    )
    assert_same({name: torch.tensor(found[f"d_{name}"]) for name in inputs}, expected, 1e-12)


def test_the_convolutions_reference():
    def convolved(x, conv_weight, conv_bias, conv_state):
        y = torch.nn.functional.conv1d(torch.cat([conv_state, x.mT], 2), conv_weight, conv_bias, groups=5)
        return [torch.nn.functional.silu(y).mT]

    shapes = {"x": (2, 9, 5), "conv_weight": (5, 1, 4), "conv_bias": (5,), "conv_state": (2, 5, 3)}
    inputs = {name: normal(*shape).double() for name, shape in shapes.items()}
    found = OPS["conv_silu_backward"].reference(
        d_out=normal(2, 9, 5).numpy(), **{n: x.numpy() for n, x in inputs.items()}
    )
    assert_same(
        {name: torch.tensor(found[f"d_{name}"]) for name in inputs}, gradients(convolved, inputs), 1e-12
    )
