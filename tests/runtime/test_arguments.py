"""What `run` accepts, and how it refuses the rest."""

import numpy as np
import pytest
from delta_data import assert_close, conv_inputs, layer_inputs, rule_inputs, without_states

import linattn

RULE, (LAYER, SHAPE), CONV = rule_inputs(T=5), layer_inputs(T=5), conv_inputs(T=5)


@pytest.mark.parametrize(
    ("op", "inputs", "params", "message"),
    [
        ("gated_delta", RULE, {}, "op is 'gated_delta'; expected one of"),
        ("gated_delta_rule", [RULE], {}, "inputs is a list"),
        ("gated_delta_rule", RULE | {"gate": RULE["g"]}, {}, "no input 'gate'"),
        ("gated_delta_rule", RULE, {"chunk": 4}, "no parameter 'chunk'"),
        ("gated_delta_rule", RULE | {"v": None}, {}, "needs the input v"),
        ("gated_delta_rule", RULE | {"beta": None}, {}, "needs the input beta"),
        ("gated_delta_rule", RULE | {"dt": RULE["beta"]}, {}, "dt needs delta=False"),
        ("gated_delta_rule", RULE | {"skip": np.ones(7, np.float32)}, {}, "skip has"),
        ("gated_delta_rule", RULE, {"delta": False}, "beta is given with delta=False"),
        ("gated_delta_rule", RULE, {"mode": "fast"}, "mode is 'fast'"),
        ("gated_delta_rule", RULE, {"mode": ["auto"]}, "mode is"),
        ("gated_delta_rule", RULE, {"scale": float("nan")}, "scale is nan"),
        (
            "gated_delta_rule",
            RULE | {"k": RULE["k"][:, :4]},
            {},
            r"k has shape \[1, 4, 1, 16\]; expected \[B=1, T=5",
        ),
        ("gated_delta_rule", RULE | {"q": RULE["q"].astype(int)}, {}, "q has type int32"),
        ("gated_delta_rule", RULE | {"q": RULE["q"].astype(complex)}, {}, "q has type complex128"),
        ("gated_delta_rule", RULE | {"q": "text"}, {}, "q has type <U4"),
        ("gated_delta_rule", rule_inputs(K=257), {}, "q has K=257; expected 1 to 256"),
        ("gated_delta_rule", rule_inputs(Hk=2, Hv=3), {}, "Hv=3 heads; expected a multiple of Hk=2"),
        ("gated_delta_rule", RULE | {"cu_seqlens": [0, 3, 2, 5]}, {}, "falls from 3 to 2"),
        ("gated_delta_rule", RULE | {"cu_seqlens": [1, 5]}, {}, "expected 0 to T=5"),
        ("gated_delta_rule", RULE | {"cu_seqlens": [0.0, 5.0]}, {}, "cu_seqlens has type float32"),
        ("gated_delta_rule", RULE | {"cu_seqlens": [0, 2**32 + 5]}, {}, "outside the range of int32"),
        (
            "gated_delta_rule",
            RULE | {"cu_seqlens": [0, 2, 5]},
            {},
            "initial_state has shape .* expected .S=2",
        ),
        ("gated_delta_rule", rule_inputs(B=2) | {"cu_seqlens": [0, 40]}, {}, "need B=1"),
        ("linear_attention", LAYER, {"head_k_dim": 16}, "needs the parameter num_k_heads"),
        ("linear_attention", LAYER, SHAPE | {"head_k_dim": 32}, "qkv has D=64 channels"),
        ("linear_attention", LAYER | {"conv_weight": np.ones((64, 17))}, SHAPE, "W=17; expected 1 to 16"),
        ("linear_attention", LAYER | {"conv_state": np.ones((1, 64, 4))}, SHAPE, "conv_state has shape"),
        ("short_conv", CONV | {"bcx": CONV["bcx"][..., 1:]}, {}, "bcx has 35 channels"),
    ],
)
def test_bad_arguments_are_named(backend, op, inputs, params, message):
    submitted = backend.runtime.submitted
    with pytest.raises(linattn.InputError, match=message):
        linattn.run(op, inputs, backend, **params)
    assert backend.runtime.submitted == submitted


class Exported:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def frozen(x):
    x = x.copy()
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        Exported,
        frozen,
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.float64),
        lambda x: x[:, ::-1].copy()[:, ::-1],
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    ],
)
def test_any_host_array_gives_the_same_bits(backend, disguise):
    plain = linattn.run("gated_delta_rule", RULE, backend)
    other = linattn.run("gated_delta_rule", {name: disguise(x) for name, x in RULE.items()}, backend)
    assert all(np.array_equal(plain[name], other[name]) for name in plain)


def test_inputs_are_unchanged_and_one_array_makes_outputs_resident(backend):
    inputs = {name: x.copy() for name, x in LAYER.items()}
    expected = linattn.run("linear_attention", inputs, backend, **SHAPE)
    assert all(np.array_equal(inputs[name], LAYER[name]) for name in LAYER)
    start = linattn.asarray(inputs["initial_state"], backend)
    result = linattn.run("linear_attention", inputs | {"initial_state": start}, **SHAPE)
    inputs["qkv"][:] = np.nan  # the call has its own copy by now
    assert all(np.array_equal(result[name].numpy(), expected[name]) for name in expected)
    assert np.array_equal(start.numpy(), LAYER["initial_state"])


def test_an_array_on_another_device_is_refused(api):
    with pytest.raises(linattn.InputError, match="q is on numpy"):
        linattn.run("gated_delta_rule", RULE | {"q": linattn.asarray(RULE["q"], "numpy")}, api)


def test_ops_describes_every_op():
    described = linattn.ops()["linear_attention"]
    assert described["inputs"]["qkv"]["shape"] == "[B,T,D]"
    assert list(described["outputs"]) == ["out", "conv_state", "final_state"]
    assert described["parameters"]["num_k_heads"]["required"]


def test_replay_is_one_submission_and_advances_every_state(backend):
    first, second = (without_states(layer_inputs(seed, T=1)[0]) for seed in range(2))
    resident = {name: linattn.asarray(x, backend) for name, x in first.items()}
    states, alone = [linattn.RecurrentState() for _ in range(3)], linattn.RecurrentState()
    with linattn.record() as step:
        outs = [linattn.run("linear_attention", resident, state=state, **SHAPE)["out"] for state in states]
    for name, x in second.items():
        resident[name].write(x)
    submitted = backend.runtime.submitted
    step.replay()
    assert backend.runtime.submitted == submitted + 1
    for inputs in (first, second):
        expected = linattn.run("linear_attention", inputs, "numpy", state=alone, **SHAPE)["out"]
    for state, out in zip(states, outs, strict=True):
        assert state.lengths == (2,)
        assert_close(out.numpy(), expected)


def test_a_replay_that_fails_moves_no_state():
    resident = {name: linattn.asarray(x, "numpy") for name, x in without_states(CONV).items()}
    states = [linattn.RecurrentState() for _ in range(2)]
    with linattn.record() as step:
        for state in states:
            linattn.run("short_conv", resident, state=state)
        with pytest.raises(linattn.InputError, match="cannot be recorded"):
            linattn.run("short_conv", CONV, "numpy")
    states[1].reset()
    linattn.run("short_conv", without_states(conv_inputs(B=2)), "numpy", state=states[1])
    with pytest.raises(linattn.StateError, match="sequences=2"):
        step.replay()
    assert states[0].lengths == (5,)
