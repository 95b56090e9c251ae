"""Files that an earlier release wrote. They are never made again: every later release must open them."""

import hashlib

import hybrid
import machine
import ml_dtypes
import numpy as np
import pytest

import linattn
from linattn.accuracy import relative_error
from linattn.operators.attention import reference

VERSION_1 = machine.ROOT / "tests/data/state-v1.safetensors"
# Each layer consumed the tokens 0 to 44 and 1000 to 1002, and all but "delta-plain" then rewound 2 and 0.
SEQUENCES = [list(range(43)), list(range(1000, 1003))]


def test_the_file_is_the_one_that_was_kept():
    assert (
        hashlib.sha256(VERSION_1.read_bytes()).hexdigest()
        == "6272f5a2e7ab74c0c11c1030b042e721ea3655e8cf9dac2bba37e0dbf2b62b35"
    )


def test_version_1_continues_and_rewinds(backend):
    kept = linattn.load(VERSION_1, backend)
    assert list(kept) == ["delta", "conv", "kv", "delta-plain", "kv-quantised", "kv-bfloat16", 7]
    model = linattn.ModelState({name: kept[name] for name in ("delta", "conv", "kv")})
    hybrid.assert_holds(model, SEQUENCES)
    with pytest.raises(linattn.StateError):
        model.rewind([11, 0])
    model.rewind([10, 2])
    longer = hybrid.extend(model, backend, [SEQUENCES[0][:-10], SEQUENCES[1][:-2]], [[50, 51], [52, 53]])
    hybrid.assert_holds(model, longer)
    plain = linattn.ModelState({"delta": kept["delta-plain"]})
    hybrid.assert_holds(plain, hybrid.extend(plain, backend, [range(45), SEQUENCES[1]], [[50], [51]]))
    assert type(kept[7]) is linattn.KVCache and kept[7].lengths == ()


def test_version_1_keeps_narrow_types(backend):
    kept = linattn.load(VERSION_1, backend)
    quantised, narrow = kept["kv-quantised"].arrays(), kept["kv-bfloat16"].arrays()
    for row, tokens in enumerate(SEQUENCES):
        exact = hybrid.inputs("attention", tokens)
        # Half a step of int8 over [-1, 1], and of e4m3 in its top binade.
        for name, most in (("k", 1 / 255), ("v", 16 / 448)):
            assert 0 < np.abs(quantised[name][row, : len(tokens)] - exact[name]).max() <= most
            assert (
                relative_error(narrow[name][row, : len(tokens)], exact[name].astype(ml_dtypes.bfloat16)) == 0
            )


def test_the_optional_fields_of_version_1(backend):
    path = VERSION_1.with_name("state-v1-optional.safetensors")
    digest = "00888824faaac19f775a67965533ef37a9e34f92777520ac7cbfe5dc020fa3c4"
    assert hashlib.sha256(path.read_bytes()).hexdigest() == digest
    kept = linattn.load(path, backend)
    shared = linattn.ModelState({"kv": kept["kv"]})
    hybrid.assert_holds(shared, hybrid.extend(shared, backend, [range(70), range(60)], [[1], [2]]))
    assert kept["waiting"].lengths == kept["waiting-kv"].lengths == (0, 0)

    window = kept["window"]  # window=20 and history=5, which took the tokens 0 to 99 and rewound 2
    with pytest.raises(linattn.StateError):
        window.rewind(4)
    window.rewind(3)
    np.testing.assert_array_equal(
        window.arrays()["k"][0, 75:], hybrid.inputs("attention", range(75, 95))["k"]
    )

    kept["seeded"].rewind(2)
    assert kept["seeded"].arrays()["conv_state"].ravel().tolist() == list(range(16))


def biased(tokens):
    inputs = {name: x[None] for name, x in hybrid.inputs("attention", tokens).items()}
    inputs["k"][..., 5] += 60
    inputs["q"][..., 5] /= 16
    return inputs


def assert_continues(cache, backend):
    """It takes tokens that fill its last blocks and start new ones, and keeps those that it had."""
    before, lengths = cache.arrays(), cache.lengths
    new = {name: np.concatenate([x] * len(lengths)) for name, x in biased(range(200, 270)).items()}
    out = linattn.run("attention", new, backend, state=cache, causal=True)["out"]
    after = cache.arrays()
    for row, length in enumerate(lengths):
        held = {name: x[[row], : length + 70] for name, x in after.items()}
        np.testing.assert_array_equal(held["k"][0, :length], before["k"][row, :length])
        assert relative_error(held["k"][0, length:], new["k"][row]) < 0.03
        assert (
            relative_error(out[[row]], reference.attention(new["q"][[row]], **held, causal=True)["out"])
            < 2e-5
        )


def test_a_quantised_cache_of_version_1_continues(backend):
    assert_continues(linattn.load(VERSION_1, backend)["kv-quantised"], backend)


def test_version_2_keeps_the_centres_of_keys(backend):
    path = VERSION_1.with_name("state-v2.safetensors")
    assert (
        hashlib.sha256(path.read_bytes()).hexdigest()
        == "d5b8dfa658ae4f0f8e2494cbb620448e4e5e94868506321baf3a3307aa39f317"
    )
    kept = linattn.load(path, backend)
    # Each layer took the tokens 0 to 69, repeated that sequence, and rewound 0 and 10.
    model = linattn.ModelState({name: kept[name] for name in ("delta", "conv", "kv")})
    hybrid.assert_holds(model, hybrid.extend(model, backend, [range(70), range(60)], [[1], [2]]))
    for name, most in (("kv-int8", 0.01), ("kv-fp8", 0.1)):  # these took `biased` keys
        assert kept[name].lengths == (70, 60)
        assert np.abs(kept[name].arrays()["k"][:, :60] - biased(range(60))["k"]).max() < most
        assert np.abs(kept[name].arrays()["k"][0] - biased(range(70))["k"]).max() < most
        assert_continues(kept[name], backend)
