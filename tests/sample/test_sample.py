"""`sample` against the exact distribution, worked out here with plain lists."""

import math

import numpy as np
import pytest

import linattn

LOGITS = (1.5 * np.random.default_rng(0).standard_normal(70)).astype(np.float32)
SEEN = np.arange(70, dtype=np.int8) % 3
DRAWS = 4096


def distribution(temperature=1, top_k=70, top_p=1, min_p=0, presence_penalty=0, repetition_penalty=1):
    scores = [
        (x if not seen else x / repetition_penalty if x > 0 else x * repetition_penalty)
        - presence_penalty * (seen == 2)
        for x, seen in zip(LOGITS.tolist(), SEEN, strict=True)
    ]
    ranked = sorted(((math.exp(x / temperature), token) for token, x in enumerate(scores)), reverse=True)[
        :top_k
    ]
    exact, total = np.zeros(len(scores)), sum(weight for weight, _ in ranked)
    for weight, token in ranked:
        if exact.sum() < top_p * total and weight >= min_p * ranked[0][0]:
            exact[token] = weight
    return exact / exact.sum()


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"temperature": 2, "top_k": 9},
        {"top_p": 0.8},
        {"temperature": 0.7, "min_p": 0.05},
        {"temperature": 1.3, "top_k": 30, "top_p": 0.9, "presence_penalty": 0.5, "repetition_penalty": 1.4},
    ],
)
def test_draws_follow_the_exact_distribution(backend, params):
    inputs = {"logits": np.tile(LOGITS, (DRAWS, 1)), "seen": np.tile(SEEN, (DRAWS, 1))}
    counts = np.bincount(linattn.run("sample", inputs, backend, seed=5, **params)["out"], minlength=70)
    expected = DRAWS * distribution(**params)
    assert not counts[expected == 0].any()
    common = expected > 5
    chi_squared, degrees = ((counts - expected)[common] ** 2 / expected[common]).sum(), common.sum()
    assert chi_squared < degrees + 4 * math.sqrt(2 * degrees)


def test_greedy_takes_the_first_largest_and_a_row_without_one_gives_minus_one(backend):
    logits = np.tile(LOGITS, (4, 1))
    logits[0, [9, 66]], logits[1, 3], logits[2, 3], logits[3] = 50, np.nan, np.inf, -np.inf
    inputs = {"logits": logits, "seen": np.zeros(logits.shape, np.int8)}
    assert linattn.run("sample", inputs, backend, temperature=0)["out"].tolist() == [9, -1, -1, -1]
