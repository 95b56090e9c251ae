"""`linattn.fla` against a float64 recurrence, and against the functions that transformers ships."""

import itertools
import math

import machine
import pytest
import torch
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

import linattn
from linattn.fla import chunk_gated_delta_rule as chunk
from linattn.fla import chunk_kda, fused_recurrent_kda
from linattn.fla import fused_recurrent_gated_delta_rule as recurrent

H, HV, K, V = 2, 4, 8, 12
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 1e-2}
both = pytest.mark.parametrize("function", [chunk, recurrent])
both_kda = pytest.mark.parametrize("function", [chunk_kda, fused_recurrent_kda])


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash(shape) % 1000))


def layer(batch=2, tokens=70, width=V, dtype=torch.float32):
    q, k = torch.nn.functional.normalize(normal(2, batch, tokens, H, K), dim=-1)
    g, beta = normal(2, batch, tokens, HV)
    v = normal(batch, tokens, HV, width)
    return {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype), "g": -g.abs() / 20, "beta": beta.sigmoid()}


def recurrence(q, k, v, g=None, gk=None, gv=None, beta=None, initial_state=None, scale=K**-0.5):
    """The outputs, and the states before each token and after the last."""
    q, k = (x.double().repeat_interleave(HV // H, 2) for x in (q, k))
    state = torch.zeros(len(v), HV, K, v.shape[3]) if initial_state is None else initial_state
    out, states = torch.zeros(v.shape, dtype=torch.float64), [state.double()]
    for t in range(v.shape[1]):
        state = states[-1]
        for gate, shape in ((g, (1, 1)), (gk, (K, 1)), (gv, (1, -1))):
            if gate is not None:
                state = state * gate[:, t].double().exp().reshape(len(v), HV, *shape)
        written = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        if beta is not None:
            written = written * beta[:, t].reshape(len(v), HV, -1)
        states.append(state + torch.einsum("bhk,bhv->bhkv", k[:, t], written))
        out[:, t] = scale * torch.einsum("bhk,bhkv->bhv", q[:, t], states[-1])
    return out, torch.stack(states, 1)


def assert_close(actual, expected, tolerance=2e-5):
    assert actual.shape == expected.shape
    assert actual.is_contiguous()
    assert (actual.double() - expected).norm() <= tolerance * expected.norm()


def assert_matches(results, inputs, tolerance=2e-5):
    out, states = recurrence(**inputs)
    assert_close(results[0], out, tolerance)
    assert_close(results[1], states[:, -1], tolerance)


@both
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_results_and_their_types(api, function, dtype):
    inputs = layer(dtype=dtype) | {"initial_state": normal(2, HV, K, V), "scale": 0.5}
    out, state = function(**inputs, output_final_state=True, backend=api)
    assert (out.dtype, state.dtype) == (dtype, torch.float32)
    assert_matches((out, state), inputs, TOLERANCES[dtype])
    assert function(**inputs, backend=api)[1] is None


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(chunk, qwen.torch_chunk_gated_delta_rule), (recurrent, qwen.torch_recurrent_gated_delta_rule)],
)
def test_a_call_as_transformers_makes_it(ours, theirs):
    q, k, v, g, beta = layer().values()
    tensors = (3 * q.repeat_interleave(2, 2), 3 * k.repeat_interleave(2, 2), v)
    options = {"g": g, "beta": beta, "initial_state": None, "output_final_state": True}
    results = (function(*tensors, **options, use_qk_l2norm_in_kernel=True) for function in (ours, theirs))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected.double())


def test_the_output_follows_q_when_chunked_and_v_when_recurrent():
    inputs = layer()
    inputs["q"] = inputs["q"].bfloat16()
    assert chunk(**inputs)[0].dtype == torch.bfloat16
    assert_close(recurrent(**inputs)[0], recurrence(**inputs)[0])


@both
@pytest.mark.parametrize("doubled", [False, True])
@pytest.mark.parametrize("bias", [None, normal(HV)], ids=["no bias", "bias"])
def test_raw_gates_are_activated(function, doubled, bias):
    inputs, (g, beta), a_log = layer(), normal(2, 2, 70, HV), normal(HV) - 3
    results = function(
        **inputs | {"g": g, "beta": beta},
        output_final_state=True,
        use_gate_in_kernel=True,
        A_log=a_log,
        dt_bias=bias,
        use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=doubled,
    )
    decay = -a_log.exp() * torch.log1p(torch.exp(g if bias is None else g + bias))
    assert_matches(results, inputs | {"g": decay, "beta": (1 + doubled) / (1 + torch.exp(-beta))})


@pytest.mark.parametrize("names", ["", "gk", "g gk beta", "gv", "g wide_beta", "g gk gv wide_beta"])
def test_gates_of_rows_and_columns(names):
    given = layer(tokens=5)
    given |= {
        "gk": -normal(2, 5, HV, K).abs(),
        "gv": -normal(2, 5, HV, V).abs(),
        "wide_beta": given["v"].sigmoid(),
    }
    inputs = {name.removeprefix("wide_"): given[name] for name in ["q", "k", "v", *names.split()]}
    inputs["initial_state"] = normal(2, HV, K, V)
    assert_matches(recurrent(**inputs, output_final_state=True, backend="numpy"), inputs)


@both
@pytest.mark.parametrize("width", [1, 257, 512])
def test_values_of_any_width(function, width):
    inputs = layer(tokens=5, width=width) | {"initial_state": normal(2, HV, K, width)}
    assert_matches(function(**inputs, output_final_state=True, backend="numpy"), inputs)


@both
@pytest.mark.parametrize("option", ["state_v_first", "transpose_state_layout"])
def test_a_transposed_state(function, option):
    inputs, initial = layer(), normal(2, HV, V, K)
    out, state = function(**inputs, initial_state=initial, output_final_state=True, **{option: True})
    assert state.is_contiguous()
    assert_matches((out, state.mT.contiguous()), inputs | {"initial_state": initial.mT})


@both
def test_no_tokens(function):
    initial = normal(2, HV, K, V)
    out, state = function(**layer(tokens=0), initial_state=initial, output_final_state=True)
    assert out.shape == (2, 0, HV, V)
    assert torch.equal(state, initial)


def test_states_between_chunks():
    inputs = layer()
    *_, states = chunk(**inputs, return_intermediate_states=True, state_v_first=True, chunk_size=32)
    assert_close(states, recurrence(**inputs)[1][:, [0, 32, 64]].mT)
    assert chunk(**layer(tokens=0), return_intermediate_states=True)[2].shape == (2, 0, HV, K, V)


def test_packed_sequences():
    inputs, initial, offsets = layer(batch=1), normal(3, HV, K, V), torch.tensor([0, 1, 1, 70])
    packing = {"initial_state": initial, "output_final_state": True, "cu_seqlens": offsets}
    hints = {"cu_seqlens_cpu": offsets, "chunk_indices": torch.tensor([[0, 0], [2, 0], [2, 1]])}
    *chunked, between = chunk(**inputs, **packing, **hints, return_intermediate_states=True)
    outs, states = zip(
        *(
            recurrence(**{name: x[:, a:b] for name, x in inputs.items()}, initial_state=initial[row, None])
            for row, (a, b) in enumerate(itertools.pairwise(offsets))
        ),
        strict=True,
    )
    for out, state in (chunked, recurrent(**inputs, **packing)):
        assert_close(out, torch.cat(outs, 1))
        assert_close(state, torch.cat([each[:, -1] for each in states]))
    assert_close(between, torch.cat([each[:, :-1:64] for each in states], 1))


def kda_layer(batch=2, tokens=70):
    return layer(batch, tokens) | {"g": -normal(batch, tokens, HV, K).abs() / 20}


def by_rows(inputs):
    """KDA's inputs as `recurrence` takes them."""
    return inputs | {"g": None, "gk": inputs["g"]}


@both_kda
def test_kda_with_gates_from_none_to_all(api, function):
    inputs = kda_layer() | {"initial_state": normal(2, HV, K, V), "scale": 0.5}
    inputs["g"][..., 0], inputs["g"][..., 1], inputs["g"][:, 40, :, 2:4] = 0, -30, -torch.inf
    assert_matches(function(**inputs, output_final_state=True, backend=api), by_rows(inputs))


@both_kda
@pytest.mark.parametrize("bound", [None, -2])
@pytest.mark.parametrize("shapes", [(), ((HV,), (HV * K,)), ((1, 1, HV, 1), (HV, K))])
def test_raw_kda_gates_are_activated(function, bound, shapes):
    inputs = kda_layer() | {"g": normal(2, 70, HV, K) - 2, "beta": normal(2, 70, HV)}
    a_log, bias = (normal(HV, 1), normal(HV, K)) if shapes else (torch.zeros(1), torch.zeros(1))
    given = {"A_log": a_log.reshape(shapes[0]), "dt_bias": bias.reshape(shapes[1])} if shapes else {}
    flags = ("output_final_state", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval")
    results = function(**inputs, **given, **dict.fromkeys(flags, True), lower_bound=bound, backend="numpy")
    rate, raw = a_log.exp(), inputs["g"] + bias
    decay = bound / (1 + torch.exp(-rate * raw)) if bound else -rate * torch.log1p(raw.exp())
    assert_matches(results, by_rows(inputs | {"g": decay, "beta": 2 / (1 + torch.exp(-inputs["beta"]))}))


@pytest.mark.parametrize(
    ("a_log", "raw", "bias", "bound", "decay"),
    [
        (110, -111, 0, None, -math.exp(-1)),  # the rate overflows, and softplus vanishes
        (1000, -500, -502, None, -math.exp(-2)),  # in float64 too
        (-90, 2.0**127, 2.0**127, None, -math.exp(-90) * 2.0**128),  # the sum overflows
        (200, 1, 0, None, -math.inf),
        (1000, 1, -1, -2, -1),  # an infinite rate times zero
        (-90, 2.0**127, 2.0**127, -2, -2 / (1 + math.exp(-math.exp(-90) * 2.0**128))),
    ],
)
def test_gates_whose_factors_overflow(a_log, raw, bias, bound, decay):
    inputs = kda_layer(tokens=5)
    raw, a_log, bias = (
        torch.full(shape, float(x)) for x, shape in ((raw, (2, 5, HV, K)), (a_log, (HV,)), (bias, (HV, K)))
    )
    options = {"use_gate_in_kernel": True, "A_log": a_log, "output_final_state": True, "backend": "numpy"}
    expected = by_rows(inputs | {"g": torch.full_like(raw, decay)})
    assert_matches(chunk_kda(**inputs | {"g": raw}, dt_bias=bias, lower_bound=bound, **options), expected)
    if bound is None:
        assert_matches(recurrent(**inputs | {"g": raw[..., 0]}, dt_bias=bias[:, 0], **options), expected)


def test_the_options_that_only_one_kda_function_has():
    inputs = kda_layer(batch=1)
    options = {"safe_gate": True, "lower_bound": -5, "state_v_first": True, "backend": "numpy"}
    *_, between = chunk_kda(
        **inputs, **options, cu_seqlens=torch.tensor([0, 70]), return_intermediate_states=True, chunk_size=32
    )
    assert_close(between, recurrence(**by_rows(inputs))[1][:, [0, 32, 64]].mT)
    inputs["beta"] = inputs["v"].sigmoid()
    assert_matches(fused_recurrent_kda(**inputs, output_final_state=True, backend="numpy"), by_rows(inputs))


SHARED_MISTAKES = [
    ({"head_first": False}, "head_first is not an argument"),
    ({"ssm_state_indices": None}, "ssm_state_indices is not an argument"),
    ({"state_v_first": True, "transpose_state_layout": True}, "transpose_state_layout is given with"),
    ({"A_log": normal(HV)}, "A_log is given without use_gate_in_kernel"),
    ({"dt_bias": normal(HV)}, "dt_bias is given without use_gate_in_kernel"),
    ({"use_gate_in_kernel": True}, "needs A_log"),
    ({"allow_neg_eigval": True}, "needs use_beta_sigmoid_in_kernel"),
    ({"q": None}, "q is a NoneType; expected a tensor"),
    ({"k": normal(1, 3, H, K).long()}, "k is torch.int64"),
    ({"k": normal(1, 3, H, K).to("meta")}, "k is torch.float32 on meta"),
    ({"k": normal(1, 3, H, K).double() * 1e60}, "k has values beyond the range of float32"),
    ({"g": normal(1, 3, HV, K)}, r"g has shape \[1, 3, 4, 8\]; expected \[B=1, T=3, HV=4\]"),
    ({"q": normal(1, 3, 3, K), "k": normal(1, 3, 3, K)}, "HV=4 heads; expected a multiple of H=3"),
    ({"q": normal(1, 3, H, 512), "k": normal(1, 3, H, 512)}, "q has K=512; expected 1 to 256"),
    ({"initial_state": normal(1, HV, K, V), "state_v_first": True}, r"expected \[N=1, HV=4, V=12, K=8\]"),
    ({"initial_state": normal(1, HV, K, V), "cu_seqlens": torch.tensor([0, 1, 3])}, "N=2"),
    ({"cu_seqlens": torch.tensor([0, 2])}, "cu_seqlens runs from 0 to 2"),
    ({"cu_seqlens": torch.tensor([0.0, 3.0])}, "cu_seqlens is float32"),
]
CHUNK_MISTAKES = [
    ({"cp_context": object()}, "cp_context is for context parallelism"),
    ({"use_graph": True}, "use_graph is for graph capture"),
    ({"max_num_seqs": 4}, "max_num_seqs is for graph capture"),
    ({"chunk_size": 48}, "chunk_size is 48"),
    ({"gk": normal(1, 3, HV, K)}, "gk is not an argument"),
    ({"cu_seqlens_cpu": torch.tensor([0, 3])}, "cu_seqlens_cpu differs"),
    ({"cu_seqlens": torch.tensor([0, 3]), "chunk_indices": torch.tensor([[0, 1]])}, "chunk_indices differs"),
]


@pytest.mark.parametrize(
    ("function", "changes", "complaint"),
    [(chunk, *each) for each in SHARED_MISTAKES + CHUNK_MISTAKES]
    + [(recurrent, *x) for x in SHARED_MISTAKES],
)
def test_what_is_not_supported_is_refused_by_name(function, changes, complaint):
    with pytest.raises(linattn.InputError, match=complaint):
        function(**layer(batch=1, tokens=3) | changes)


KDA_MISTAKES = [
    ({"g": None}, "g is None"),
    ({"beta": None}, "beta is None"),
    ({"g": normal(1, 3, HV)}, r"expected \[B=1, T=3, HV=4, K=8\]"),
    ({"dt_bias": normal(HV), "use_gate_in_kernel": True}, r"dt_bias has shape \[4\]; expected \[HV\*K=32\]"),
    ({"A_log": normal(HV)}, "A_log is given without use_gate_in_kernel"),
    ({"lower_bound": -5}, "lower_bound is given without use_gate_in_kernel"),
    ({"lower_bound": 1, "use_gate_in_kernel": True}, "lower_bound is 1"),
    ({"ssm_state_indices": None}, "ssm_state_indices is not an argument"),
]


@pytest.mark.parametrize(
    ("function", "changes", "complaint"),
    [(function, *each) for function in (chunk_kda, fused_recurrent_kda) for each in KDA_MISTAKES]
    + [(chunk_kda, *each) for each in CHUNK_MISTAKES[:-1]]
    + [(chunk_kda, {"safe_gate": True, "use_gate_in_kernel": True}, "needs lower_bound")],
)
def test_what_kda_does_not_support_is_refused_by_name(function, changes, complaint):
    with pytest.raises(linattn.InputError, match=complaint):
        function(**kda_layer(batch=1, tokens=3) | changes)


def test_parameters_are_taken_when_gradients_are_off():
    inputs = layer()
    with torch.no_grad():
        out, _ = chunk(**{name: torch.nn.Parameter(x) for name, x in inputs.items()})
    assert_close(out, recurrence(**inputs)[0])


def test_the_module_is_an_attribute_and_says_what_it_needs():
    assert linattn.fla.chunk_gated_delta_rule is chunk
    ran = machine.python("-c", "import sys, linattn; sys.modules['torch'] = None; linattn.fla")
    assert "linattn.fla needs PyTorch" in ran.stderr and "extra `transformers`" in ran.stderr
