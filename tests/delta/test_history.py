"""Rewinding a recurrent state across the journal's wrap and the checkpoint's moves."""

import pytest
from delta_data import assert_close, conv_inputs, layer_inputs, reference, rule_inputs, tokens, without_states

import linattn


def by_row():
    inputs = rule_inputs(B=2, T=150)
    return inputs | {"g": rule_inputs(B=2, T=150, Hv=32)["g"].reshape(2, 150, 2, 16)}, {"use_qk_l2norm": True}


LAYERS = {
    "linear_attention": lambda: layer_inputs(B=2, T=150),
    "gated_delta_rule": by_row,
    "short_conv": lambda: (conv_inputs(B=2, T=150), {}),
}


def assert_state_after(state, op, inputs, params, count):
    expected = reference(op, tokens(inputs, 0, count), **params)
    assert state.lengths == (count, count)
    for name, array in state.arrays().items():
        assert_close(array, expected["final_state" if name == "recurrent_state" else name])


@pytest.mark.parametrize(
    ("op", "mode"), [*((op, {}) for op in LAYERS), ("linear_attention", {"mode": "chunked"})]
)
def test_rewind_equals_a_shorter_run(backend, op, mode):
    inputs, params = LAYERS[op]()
    params |= mode
    whole, state, at = reference(op, without_states(inputs), **params)["out"], linattn.RecurrentState(10), 0
    for move in (2, -2, 5, -1, 40, -10, *[1] * 45, -3, -7, 9, 9, 9, 9, -10, 10, 11, -10, 1):
        if move > 0:
            out = linattn.run(op, tokens(inputs, at, at + move), backend, state=state, **params)["out"]
            assert_close(out, whole[:, at : at + move])
        else:
            state.rewind(-move)
            assert_state_after(state, op, inputs, params, at + move)
        at += move


def test_rewinds_add_up_against_the_history():
    inputs, params = LAYERS["linear_attention"]()
    state = linattn.RecurrentState(history=10)
    linattn.run("linear_attention", tokens(inputs, 0, 30), "numpy", state=state, **params)
    state.rewind(6)
    with pytest.raises(linattn.StateError, match=r"history=10 still reaches back \(4, 4\)"):
        state.rewind([1, 5])
    assert_state_after(state, "linear_attention", inputs, params, 24)


@pytest.mark.parametrize("history", [0, 64])
def test_decode_allocates_and_plans_nothing(api, history):
    inputs, params = layer_inputs(T=1)
    step = {name: linattn.asarray(x, api) for name, x in without_states(inputs).items()}
    state = linattn.RecurrentState(history)

    def decode():
        for _ in range(260):
            linattn.run("linear_attention", step, state=state, **params)
        return api.runtime.pool.allocations, len(api.calls)

    assert decode() == decode()
