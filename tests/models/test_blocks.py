"""Families of a user's own, and the fusion of their graphs."""

import ast
import json
import runpy
from collections import Counter

import machine
import model_files
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file
from safetensors.torch import load_file
from torch.nn import functional

import linattn
from linattn import blocks
from linattn.accuracy import relative_error
from linattn.engine.loading import planned

pytestmark = pytest.mark.quick

EXAMPLE = machine.ROOT / "examples/own_family.py"


def example_in_pytorch(w, ids):
    def parallel(at, mixer, x):
        h = functional.layer_norm(x, (32,), w[f"{at}.norm"], eps=1e-5)
        return x + mixer(h) + (h @ w[f"{at}.up"].T).relu().square() @ w[f"{at}.down"].T

    def convolution(h):
        b, c, x = (h @ w["layers.0.in_proj"].T).split(32, dim=1)
        mixed = functional.conv1d(functional.pad((b * x).T, (2, 0)), w["layers.0.conv"][:, None], groups=32)
        return (c * mixed.T) @ w["layers.0.o_proj"].T

    def attention(h):
        q, k, v = ((h @ w[f"layers.1.{x}_proj"].T).reshape(-1, 2, 16).transpose(0, 1) for x in "qkv")
        at = torch.arange(len(h))
        turn = torch.exp(1j * at[:, None] * 1e4 ** -(torch.arange(8) / 8))
        q, k = (torch.complex(*x.split(8, dim=2)) * turn for x in (q, k))
        q, k = (torch.cat([x.real, x.imag], dim=2) for x in (q, k))
        seen = (at <= at[:, None]) & (at > at[:, None] - 16)
        out = functional.scaled_dot_product_attention(q, k, v, seen)
        return out.transpose(0, 1).flatten(1) @ w["layers.1.o_proj"].T

    x = parallel("layers.1", attention, parallel("layers.0", convolution, w["embed_tokens"][ids]))
    return (functional.rms_norm(x, (32,), w["norm"], 1e-5) @ w["lm_head"].T).numpy()


def test_the_examples_family_computes_what_it_says(tmp_path):
    example, ids = runpy.run_path(str(EXAMPLE)), list(range(40))
    example["save_random_model"](tmp_path)
    linattn.register_family("parallel", example["build"])
    weights = {name[:-7]: x for name, x in load_file(tmp_path / "model.safetensors").items()}
    logits = linattn.load_model(tmp_path, "numpy").logits(ids)
    assert relative_error(logits, example_in_pytorch(weights, ids)) < 1e-4
    assert len(EXAMPLE.read_text().splitlines()) < 80


def test_the_built_in_families_use_only_the_public_blocks():
    for path in set(machine.ROOT.glob("linattn/families/[!_]*.py")):
        imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        (own,) = [node for node in imports if node.module.startswith("linattn")]
        assert own.module == "linattn.blocks" and {name.name for name in own.names} <= set(blocks.__all__)


@pytest.mark.parametrize(
    ("family", "ops"),
    [
        ("qwen3_5", {"linear": 12, "linear_attention": 2, "rope": 1, "attention": 1}),
        (
            "qwen3_5_moe",
            {"linear": 15, "linear_attention": 2, "rope": 1, "attention": 1, "rms_norm": 3, "experts": 3},
        ),
        ("granite_h_moe", {"linear": 15, "linear_attention": 2, "attention": 1, "rms_norm": 5, "experts": 3}),
        ("olmo_hybrid", {"linear": 12, "linear_attention": 2, "attention": 1, "rms_norm": 4}),
        ("lfm2", {"linear": 12, "short_conv": 2, "rope": 1, "attention": 1}),
        (
            "nemotron_h",
            {"linear": 6, "linear_attention": 1, "attention": 1, "rms_norm": 1, "squared_relu": 1},
        ),
        ("lfm2_moe", {"linear": 10, "short_conv": 2, "rope": 1, "attention": 1, "rms_norm": 2, "experts": 2}),
    ],
)
def test_norms_gates_and_residuals_take_no_call_of_their_own(family, ops, tmp_path):
    body = planned(model_files.save(model_files.build(family), tmp_path), None, None).network.body
    counts = Counter(each.node.op for each in body if each.node.op in linattn.ops())
    assert counts == ops | {"embedding": 1}


_UNARY = {
    blocks.silu: lambda x: x / (1 + np.exp(-x)),
    blocks.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    blocks.gelu: lambda x: functional.gelu(torch.tensor(x)).numpy(),
    blocks.squared_relu: lambda x: np.maximum(x, 0) ** 2,
}
_RECENT = st.integers(1, 4)
_STEPS = st.tuples(
    st.sampled_from([*["linear", "add", "multiply"] * 3, "norm", "heads", "scale", "glu", *_UNARY]),
    _RECENT,
    _RECENT,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(_STEPS, min_size=1, max_size=10))
def test_any_graph_computes_the_same_when_it_is_fused(tmp_path_factory, steps):
    folder, rng = tmp_path_factory.getbasetemp() / "graphs", np.random.default_rng(0)
    names = [
        "embed_tokens",
        *(f"mixer.{x}_proj" for x in "qkvo"),
        *(f"{x}{n}" for n in range(10) for x in "ab"),
    ]
    w = {name: rng.standard_normal((16, 16), np.float32) / 4 for name in names}
    vector, ids = rng.uniform(0.5, 1.5, 16).astype(np.float32), [3, 1, 4, 1, 5]
    if not folder.exists():
        folder.mkdir()
        config = {"model_type": "graph", "hidden_size": 16, "vocab_size": 16, "num_attention_heads": 1}
        (folder / "config.json").write_text(json.dumps(config))
        save_file({f"{name}.weight": x for name, x in w.items()}, folder / "model.safetensors")

    def evaluate(x, linear, norm, function):
        values = [x] * 4
        for n, (kind, first, second) in enumerate(steps):
            a, b = values[-first], values[-second]
            made = {
                "linear": lambda: linear(f"a{n}", a),  # noqa: B023
                "glu": lambda: function(blocks.silu, linear(f"a{n}", a)) * linear(f"b{n}", a),  # noqa: B023
                "add": lambda: a + b,  # noqa: B023
                "multiply": lambda: a * b,  # noqa: B023
                "norm": lambda: norm(vector, a),  # noqa: B023
                "heads": lambda: norm(vector[:4], a),  # noqa: B023
                "scale": lambda: vector * a * 0.5,  # noqa: B023
            }
            values.append(made[kind]() if kind in made else function(kind, a))
        return values[-1] + values[-3]

    def build(weights):
        linears = {name: blocks.Linear.read(weights, name, 16, 16) for name in names[5:]}
        attention = blocks.Attention.read(weights, "mixer", blocks.Heads.read(weights))

        def layer(x):
            norm = lambda weight, x: blocks.RMSNorm(weight, 1e-3)(x)  # noqa: E731
            return evaluate(attention(x), lambda name, x: linears[name](x), norm, lambda f, x: f(x))

        return blocks.Transformer(weights, [layer], lambda x: x, is_tied=True)

    def norm(weight, x):
        heads = x.reshape(len(x), -1, weight.size)
        return (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 1e-3) * weight).reshape(x.shape)

    q, k, v = (torch.tensor(w["embed_tokens"][ids] @ w[f"mixer.{x}_proj"].T)[None].double() for x in "qkv")
    x = functional.scaled_dot_product_attention(q, k, v, is_causal=True)[0].numpy() @ w["mixer.o_proj"].T
    exact = evaluate(x, lambda name, x: x @ w[name].T, norm, lambda f, x: _UNARY[f](x)) @ w["embed_tokens"].T
    linattn.register_family("graph", build)
    assert relative_error(linattn.load_model(folder, "numpy").logits(ids), exact) < 1e-4


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda weights: None, "Transformer"),
        (lambda weights: blocks.Transformer(weights, [lambda x: x], lambda x: x), "mixes tokens"),
        (lambda weights: blocks.Transformer(weights, [lambda x: x + np.ones(3)], lambda x: x), "width 32"),
        (lambda weights: blocks.Transformer(weights, [lambda x: None], lambda x: x), "layer 0"),
        (lambda weights: blocks.Linear.read(weights, "absent", 1, 1), "absent.weight"),
    ],
)
def test_a_familys_mistakes_are_named(tmp_path, build, cause):
    runpy.run_path(str(EXAMPLE))["save_random_model"](tmp_path)
    linattn.register_family("parallel", build)
    with pytest.raises(linattn.InputError, match=cause):
        linattn.load_model(tmp_path, "numpy")
