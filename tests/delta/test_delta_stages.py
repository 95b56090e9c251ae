"""Each stage as an op of its own, fed by the ones before it."""

import numpy as np
import pytest
from delta_data import assert_close, check, reference, rule_inputs

import linattn


@pytest.mark.parametrize("by_row", [False, True])
def test_stages_compose_into_the_rule(backend, by_row):
    x = rule_inputs(B=2, T=23, Hk=2, Hv=4, K=6, V=5)
    x["g"] = np.maximum(x["g"], -1)
    if by_row:
        x["g"] = x["g"][..., None] * np.linspace(0.1, 1, 6, dtype=np.float32)
    expected = reference("gated_delta_rule", x)

    def stage(op, arrays, **params):
        return check(op, {name: arrays[name] for name in linattn.ops()[op]["inputs"]}, backend, **params)

    for op in ("chunk_g_cumsum", "chunk_neumann", "chunk_qk"):
        x |= stage(op, x, chunk_size=10)
    x |= stage("chunk_correct_v", x)
    state, outputs = x.pop("initial_state"), []
    for start in range(0, 23, 10):
        chunk = {name: array[:, start : start + 10] for name, array in x.items()} | {"S": state}
        chunk |= stage("chunk_vnew", chunk)
        outputs.append(stage("chunk_output", chunk)["out"])
        state = stage("chunk_state_update", chunk)["S"]
    assert_close(np.concatenate(outputs, axis=1), expected["out"])
    assert_close(state, expected["final_state"])


def test_l2_norm_has_its_epsilon_under_the_root(backend):
    x = np.zeros((1, 2, 1, 4), np.float32)
    x[0, 0] = 5e-4
    out = linattn.run("l2_norm", {"x": x}, backend)["out"]
    assert_close(out[0, :, 0], [[0.5 / 2**0.5] * 4, [0] * 4])


def test_the_reference_on_a_worked_example():
    """S = 1; halved; 0.5 + 2 * 0.25 * (3 - 2 * 0.5) = 1.5; out = 4 * 1.5."""
    values = {"q": 4, "k": 2, "v": 3, "initial_state": 1}
    inputs = {name: np.full((1, 1, 1, 1), value) for name, value in values.items()}
    inputs |= {"g": np.full((1, 1, 1), np.log(0.5)), "beta": np.full((1, 1, 1), 0.25)}
    result = reference("gated_delta_rule", inputs)
    assert (result["final_state"].item(), result["out"].item()) == pytest.approx((1.5, 6))


def test_a_state_stage_takes_one_chunk():
    arrays = {"U": np.ones((1, 129, 1, 2)), "Wk": np.ones((1, 129, 1, 2)), "S": np.ones((1, 1, 2, 2))}
    with pytest.raises(linattn.InputError, match="U has T=129; expected 0 to 128"):
        linattn.run("chunk_vnew", arrays, "numpy")
