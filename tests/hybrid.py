"""A small hybrid model for the state tests. A token is a number that stands for each layer's inputs.

The files in data/ hold these inputs, so the sizes and the values here must stay as they are.
"""

import functools

import numpy as np

import linattn
from linattn.accuracy import relative_error
from linattn.bench.workloads import reference

HISTORY = 12
TOLERANCE = 2e-5

_SHAPES = {
    "linear_attention": {"qkv": (64,), "g": (2,), "beta": (2,)},
    "short_conv": {"bcx": (24,)},
    "attention": {"q": (2, 16), "k": (1, 16), "v": (1, 16)},
}
PARAMS = {
    "linear_attention": {"num_k_heads": 1, "head_k_dim": 16},
    "short_conv": {},
    "attention": {"causal": True},
}
_TAPS = {"linear_attention": (64, 4), "short_conv": (8, 3)}
# A layer's name starts with the key of its op.
_OPS = {"delta": "linear_attention", "conv": "short_conv", "kv": "attention"}


def op_of(name):
    return _OPS[name.split("-")[0]]


def new_model(history=HISTORY, **more):
    layers = {"delta": linattn.RecurrentState(history), "conv": linattn.RecurrentState(history)}
    return linattn.ModelState(layers | {"kv": linattn.KVCache()} | more)


def _noise(salt, numbers, shape):
    """Values in [-1, 1) from integer arithmetic, which no release of NumPy can change."""
    size = int(np.prod(shape))
    x = np.asarray(numbers, np.uint64).reshape(-1, 1) * np.uint64(size) + np.arange(size, dtype=np.uint64)
    x += np.uint64(salt << 32)
    for _ in range(2):
        x = (x ^ x >> np.uint64(29)) * np.uint64(0x9E3779B97F4A7C15)
    return ((x >> np.uint64(44)) / 2.0**19 - 1).astype(np.float32).reshape(-1, *shape)


def inputs(op, tokens, dtype=np.float32):
    """One sequence's inputs, without the batch axis."""
    drawn = {name: _noise(salt, tokens, shape) for salt, (name, shape) in enumerate(_SHAPES[op].items(), 1)}
    if "g" in drawn:  # long memory, so that a stale token shows
        drawn |= {"g": -0.02 * np.abs(drawn["g"]), "beta": 0.4 * np.abs(drawn["beta"])}
    return {name: x.astype(dtype) for name, x in drawn.items()}


def weights(op):
    return {"conv_weight": _noise(9, [0], _TAPS[op])[0]} if op in _TAPS else {}


def feed_layer(op, state, device, sequences, packed=False, dtype=np.float32, mode="auto"):
    """Appends each sequence's tokens, and returns each sequence's output."""
    each = [inputs(op, tokens, dtype) for tokens in sequences]
    ends = np.cumsum([len(tokens) for tokens in sequences])
    if packed or len(set(map(len, sequences))) > 1:
        given = {name: np.concatenate([x[name] for x in each])[None] for name in each[0]}
        given["cu_seqlens"] = np.array([0, *ends])
    else:
        given = {name: np.stack([x[name] for x in each]) for name in each[0]}
    params = PARAMS[op] | ({"mode": mode} if op == "linear_attention" else {})
    out = linattn.run(op, given | weights(op), device, state=state, **params)["out"]
    return np.split(out.reshape(-1, *out.shape[2:]), ends[:-1])


def feed(model, device, sequences, **how):
    return {name: feed_layer(op_of(name), model[name], device, sequences, **how) for name in model}


@functools.lru_cache(maxsize=64)
def fresh(op, tokens):
    """The float64 result of one run over one sequence, under the names of `out` and `arrays()`."""
    given = {name: x[None] for name, x in inputs(op, tokens).items()}
    results = {name: x[0] for name, x in reference(op, given | weights(op), **PARAMS[op]).items()}
    if "final_state" in results:
        results["recurrent_state"] = results.pop("final_state")
    return results | {name: given[name][0] for name in "kv" if name in given}


def assert_holds(model, sequences):
    """The state is that of a fresh run over each sequence."""
    assert model.lengths == tuple(map(len, sequences))
    for name, arrays in model.arrays().items():
        assert model[name].lengths == model.lengths
        assert bool(arrays) == bool(sequences)
        for row, tokens in enumerate(sequences):
            expected = {key: x for key, x in fresh(op_of(name), tuple(tokens)).items() if key != "out"}
            assert arrays.keys() == expected.keys()
            for key, x in expected.items():
                held = arrays[key][row, : len(tokens)] if key in "kv" else arrays[key][row]
                assert relative_error(held, x) <= TOLERANCE, (name, key, row)


def extend(model, device, sequences, more, **how):
    """Appends tokens, holds the outputs to a fresh run, and returns the longer sequences."""
    longer = [[*old, *new] for old, new in zip(sequences or [[]] * len(more), more, strict=True)]
    assert_outputs(feed(model, device, more, **how), longer)
    return longer


def assert_outputs(outputs, sequences):
    """Each layer's outputs are those of a fresh run, for each sequence's last tokens."""
    for name, outs in outputs.items():
        for tokens, out in zip(sequences, outs, strict=True):
            expected = fresh(op_of(name), tuple(tokens))["out"][len(tokens) - len(out) :]
            assert relative_error(out, expected) <= TOLERANCE, name


def resident(model, device, tokens):
    """By op, device arrays with one token for each sequence."""
    return {
        op: {name: linattn.asarray(x[:, None], device) for name, x in inputs(op, tokens).items()}
        | weights(op)
        for op in map(op_of, model)
    }


def run_resident(model, device, arrays, more=None):
    """`more` has further inputs for some layers."""
    outputs = {}
    for name, state in model.items():
        op, own = op_of(name), (more or {}).get(name, {})
        outputs[name] = linattn.run(op, arrays[op] | own, device, state=state, **PARAMS[op])["out"]
    return outputs


class Decoder:
    """Takes a decode step with these tokens and records it. A call replays it with others."""

    def __init__(self, model, device, tokens, more=None):
        self._arrays = resident(model, device, tokens)
        with linattn.record() as self.recording:
            self._outputs = run_resident(model, device, self._arrays, more)

    def __call__(self, tokens):
        for op, arrays in self._arrays.items():
            for name, x in inputs(op, tokens).items():
                arrays[name].write(x[:, None])
        self.recording.replay()
        return {name: out.numpy() for name, out in self._outputs.items()}


def started(device, *lengths, history=HISTORY, **more):
    """A model that has consumed sequences of these lengths, and those sequences."""
    model = new_model(history, **more)
    sequences = [list(range(1000 * row, 1000 * row + length)) for row, length in enumerate(lengths)]
    feed(model, device, sequences)
    return model, sequences


def contents(state):
    """Everything that a user can see of a state, in a form that compares bit for bit."""
    if isinstance(state, linattn.ModelState):
        return {name: contents(layer) for name, layer in state.items()}
    arrays = {name: (x.dtype, x.shape, x.tobytes()) for name, x in state.arrays().items()}
    return type(state), state.lengths, arrays
