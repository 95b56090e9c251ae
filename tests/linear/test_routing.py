"""The sigmoid and grouped routers of `experts`, and `head_linear`."""

import numpy as np
import pytest

import linattn


def shares(backend, logits, bias=None, **params):
    """Each expert's share: expert e gives a row that is 1 in channel e."""
    tokens, count = logits.shape
    inputs = {
        "x": np.ones((tokens, count), np.float32),
        "router_logits": logits.astype(np.float32),
        "up_weight": np.eye(count, dtype=np.float32),
        "down_weight": np.eye(count, dtype=np.float32).reshape(-1, 1),
    }
    if bias is not None:
        inputs["router_bias"] = bias.astype(np.float32)
    params = {"scoring": "sigmoid", "activation": "squared_relu"} | params
    return linattn.run("experts", inputs, backend, **params)["out"]


def logits_of(*scores):
    return np.log(np.array([scores]) / (1 - np.array([scores])))


def test_a_bias_chooses_experts_but_does_not_weigh_them(backend):
    got = shares(backend, logits_of(0.9, 0.6, 0.2, 0.5), np.array([-1, 0, 1, 0]), top_k=2, scale=2)
    np.testing.assert_allclose(got, [[0, 1.5, 0.5, 0]], atol=1e-5)


def test_groups_count_by_their_two_best_experts_even_below_zero(backend):
    logits = logits_of(0.9, 0.1, 0.6, 0.5, 0.3, 0.7)
    got = shares(backend, logits, np.full(6, -2), top_k=2, groups=3, top_groups=1, normalize=False)
    np.testing.assert_allclose(got, [[0, 0, 0.6, 0.5, 0, 0]], atol=1e-5)


def test_more_experts_than_a_work_group_has_invocations(api):
    rng = np.random.default_rng(0)
    logits, bias = rng.standard_normal((2, 320)), rng.standard_normal(320) / 4
    got, want = (shares(x, logits, bias, top_k=8, groups=8, top_groups=3) for x in (api, "numpy"))
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_nan_spoils_only_its_own_row(backend):
    logits = np.concatenate([logits_of(0.9, 0.1, 0.6, 0.5, 0.3, 0.7)] * 2)
    logits[0, 1] = np.nan
    got = shares(backend, logits, np.zeros(6), top_k=2, groups=3, top_groups=1)
    assert np.isnan(got[0]).all() and np.isfinite(got[1]).all()


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"scoring": "softmax"}, "need scoring='sigmoid'"),
        ({"groups": 4}, "6 experts are in 4 groups"),
        ({"groups": 2, "top_groups": 3}, "top_groups is 3"),
        ({"groups": 3, "top_k": 3}, "top_k is 3; expected at most 2"),
        ({"activation": "silu"}, "needs the input gate_weight"),
    ],
)
def test_routers_that_make_no_sense_are_refused(params, cause):
    with pytest.raises(linattn.InputError, match=cause):
        shares("numpy", np.zeros((1, 6)), np.zeros(6), **{"top_k": 2} | params)


@pytest.mark.parametrize("leading", [(), (0,), (2, 19)])
def test_each_head_has_its_own_matrix(backend, leading):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((*leading, 3, 8), np.float32), rng.standard_normal((15, 8), np.float32)
    got = linattn.run("head_linear", {"x": x, "weight": weight}, backend)["out"]
    np.testing.assert_allclose(got, np.einsum("...hk,hnk->...hn", x, weight.reshape(3, 5, 8)), atol=1e-5)
    with pytest.raises(linattn.InputError, match="multiple of x's H=3"):
        linattn.run("head_linear", {"x": x, "weight": weight[:14]}, backend)
