"""Drafts from a model's own layer for multi-token prediction."""

import functools

import model_files
import numpy as np
import predictor_files
import pytest
from model_files import VOCABULARY, ids
from test_engine import drive, finish

import linattn
from linattn import Engine
from linattn.engine.draft_predictor import PredictorDrafts
from linattn.models.predictor import Predictor

build = functools.cache(predictor_files.build)
NEARLY = 0.002  # a `context_weight` at which most drafts are right, but not all


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def loaded(context_weight=NEARLY, backend="numpy", family="qwen3_5", dtype="float32"):
        folder = predictor_files.save(*build(family, context_weight), tmp_path_factory.mktemp(family))
        return linattn.load_model(folder, backend, dtype=dtype)

    return loaded


@pytest.fixture
def rounds(monkeypatch):
    """The drafts proposed and accepted in each round."""
    noted, note = [], PredictorDrafts.note

    def noting(self, sequence, proposed, accepted):
        noted.append((proposed, accepted))
        note(self, sequence, proposed, accepted)

    monkeypatch.setattr(PredictorDrafts, "note", noting)
    return noted


def plain(model, prompts, **options):
    return Engine(model, draft=None).generate(prompts, **options)


def assert_drafts_as_transformers(monkeypatch, model, reference, prompt):
    """Every round has three drafts, and follows one in which some were rejected."""
    passes, proposed, propose = [], [], PredictorDrafts.propose

    def reading(method):
        def read(self, *arguments):
            output = method(self, *arguments)
            passes.append(output.logits and output.logits.numpy()[0])
            return output

        return read

    def noting(self, counts):
        ((sequence, _),) = counts.items()
        drafts = propose(self, {sequence: 3})
        proposed.append((passes[-3:], list(drafts[sequence])))
        return drafts

    for name in ("follow", "deepen"):
        monkeypatch.setattr(Predictor, name, reading(getattr(Predictor, name)))
    monkeypatch.setattr(PredictorDrafts, "propose", noting)
    monkeypatch.setattr(PredictorDrafts, "most", lambda *_: 3)
    monkeypatch.setattr(PredictorDrafts, "note", lambda *_: None)
    engine = Engine(model, draft="mtp")
    request = engine.submit(prompt, max_tokens=40, ignore_eos=True)
    widths = []
    while len(widths) < 4:
        assert request.finish_reason is None
        engine.step()
        for logits, drafts in proposed[len(widths) :]:
            want = predictor_files.draft_logits(*reference, prompt + request.tokens, drafts)
            for got, exact in zip(logits, want, strict=True):
                np.testing.assert_allclose(got, exact[: len(got)], atol=1e-4)
            widths.append(len(logits[0]))
    return widths


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["safetensors", "gguf", "beside"])
@pytest.mark.parametrize("family", predictor_files.FAMILIES)
def test_three_drafts_have_transformers_logits(tmp_path, monkeypatch, family, kind):
    reference, source = build(family), tmp_path / "m-Q8_0.gguf"
    if kind == "safetensors":
        source = predictor_files.save(*reference, tmp_path)
    elif kind == "gguf":
        predictor_files.save_gguf(*reference, family, source)
    else:
        model_files.save_gguf(reference[0], family, source)
        predictor_files.save_gguf(*reference, family, tmp_path / "mtp-m-Q8_0.gguf", is_alone=True)
        predictor_files.save_gguf(*build(family, 0), family, tmp_path / "mtp-other-Q8_0.gguf", is_alone=True)
    model = linattn.load_model(source, "numpy", dtype="float32")
    assert_drafts_as_transformers(monkeypatch, model, reference, ids(61))


def test_the_same_on_a_device(load, api, monkeypatch):
    assert_drafts_as_transformers(monkeypatch, load(None, api), build("qwen3_5"), ids(61))


@pytest.mark.parametrize("prompt", [ids(1), ids(400)])
def test_the_same_after_accepted_drafts_and_a_prompt_in_pieces(load, monkeypatch, prompt):
    assert_drafts_as_transformers(monkeypatch, load(), build("qwen3_5", NEARLY), prompt)


def test_common_tokens_are_drafted_from_a_part_of_the_vocabulary(load, monkeypatch):
    prompt = [token % (VOCABULARY // 4) for token in ids(130)]
    widths = assert_drafts_as_transformers(monkeypatch, load(None), build("qwen3_5"), prompt)
    assert widths == [VOCABULARY // 4] * 4
    monkeypatch.undo()
    options = {"max_tokens": 12, "presence_penalty": 1, "logit_bias": {3: 2}}
    assert load().generate(prompt, **options).tokens == plain(load(), [prompt], **options)[0].tokens


@pytest.mark.quick
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.9, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5, "seed": 1},
        {"frequency_penalty": 0.3, "logit_bias": {5: 1}, "bad_words_ids": [[7, 9]], "min_tokens": 9},
    ],
)
def test_drafts_save_passes_and_change_no_answer(load, rounds, options):
    model, options = load(), options | {"max_tokens": 60, "logprobs": 2}
    (want,), engine = plain(model, [ids(20)], **options), Engine(model)
    assert not rounds
    got = engine.submit(ids(20), **options)
    assert finish(engine) < 36
    assert any(accepted < proposed for proposed, accepted in rounds)
    rounds.clear()
    for answer in (got, model.generate(ids(20), **options)):
        assert answer.tokens == want.tokens
        np.testing.assert_allclose(answer.logprobs, want.logprobs, atol=1e-4)
    assert rounds and "".join(model.stream(ids(20), **options)) == want.text


def test_a_reused_prefix_still_drafts(load, rounds):
    engine = Engine(load(0))
    (first,) = engine.generate([ids(100)], max_tokens=10)
    rounds.clear()
    prompt = ids(100) + first.tokens + ids(9, 1)
    (second,) = engine.generate([prompt], max_tokens=30)
    assert second.reused >= 109 and second.tokens == plain(load(0), [prompt], max_tokens=30)[0].tokens
    assert sum(accepted for _, accepted in rounds) == sum(proposed for proposed, _ in rounds) > 20


@pytest.mark.parametrize("length", range(20, 29))
@pytest.mark.parametrize("end", ["stop_token_ids", "stop"])
def test_an_answer_that_ends_among_accepted_drafts_leaves_a_sound_prefix(load, length, end):
    model = load(0)
    (whole,) = plain(model, [ids(30)], max_tokens=length, ignore_eos=True)
    last = whole.tokens[-1:]
    options = {"max_tokens": 60, "ignore_eos": True, end: last if end != "stop" else model.detokenize(last)}
    engine = Engine(model)
    (first,) = engine.generate([ids(30)], **options)
    assert first.tokens == plain(model, [ids(30)], **options)[0].tokens
    prompt = ids(30) + first.tokens + ids(9, 1)
    (second,) = engine.generate([prompt], max_tokens=9, logprobs=0)
    np.testing.assert_allclose(
        second.logprobs, plain(model, [prompt], max_tokens=9, logprobs=0)[0].logprobs, atol=1e-4
    )
    assert end == "stop" or second.reused >= 29 + len(first.tokens)


def test_between_checkpoints_a_round_is_queued_before_the_last_is_read(load, monkeypatch):
    are_ahead, propose = [], PredictorDrafts.propose

    def noting(self, counts):
        are_ahead.append(all(map(self._first.unread, counts)))
        return propose(self, counts)

    monkeypatch.setattr(PredictorDrafts, "propose", noting)
    prompts, options = [ids(50), ids(7, 1)], {"max_tokens": 150, "ignore_eos": True, "logprobs": 0}
    for got, want in zip(
        Engine(load()).generate(prompts, **options), plain(load(), prompts, **options), strict=True
    ):
        np.testing.assert_allclose(got.logprobs, want.logprobs, atol=1e-4)
    assert are_ahead.count(False) <= 6 < are_ahead.count(True)  # each takes three checkpoints


def test_the_number_of_drafts_follows_the_acceptance_and_the_load(load, rounds):
    load(0).generate(ids(5), max_tokens=100)
    assert max(rounds) == (7, 7)
    rounds.clear()
    load(None).generate(ids(5), max_tokens=200)
    assert 0 < len(rounds) < 8
    for sequences, most in ((4, 3), (8, 1), (9, 0)):
        rounds.clear()
        Engine(load(0)).generate([ids(5, seed) for seed in range(sequences)], max_tokens=1 + 4 * (most + 1))
        assert max(rounds, default=(0, 0)) == (most, most)


@pytest.mark.parametrize("seed", range(4))
def test_random_arrivals_cancellations_prefixes_and_tight_memory(load, rounds, seed):
    model = load(family=predictor_files.FAMILIES[seed % 3])
    drive(model, seed, "mtp", 10)
    assert rounds


def test_those_on_a_device_at_a_gpus_precision(load, api):
    drive(load(backend=api, dtype="bfloat16"), 2, "mtp", 4, k_format="int8", v_format="int8")


def test_two_engines_may_take_turns_on_one_model(load):
    engines = [Engine(load()), Engine(load())]
    requests = [engine.submit(ids(9, seed), max_tokens=30) for seed, engine in enumerate(engines)]
    for turn in range(200):
        engines[turn % 3 == 0].step()
    want = plain(load(), [ids(9, 0), ids(9, 1)], max_tokens=30)
    assert [request.tokens for request in requests] == [request.tokens for request in want]


def test_a_predictor_that_gives_nan_changes_no_answer(tmp_path, backend):
    model, predictor = predictor_files.build("qwen3_5")
    predictor.layers[0].eh_proj.weight.data[0] = float("nan")
    loaded = linattn.load_model(predictor_files.save(model, predictor, tmp_path), backend, dtype="float32")
    assert loaded.generate(ids(9), max_tokens=9).tokens == plain(loaded, [ids(9)], max_tokens=9)[0].tokens


@pytest.mark.quick
def test_a_model_without_the_layer_or_with_a_broken_one_runs_and_has_the_same_states(tmp_path):
    reference, path, beside = build("qwen3_5"), tmp_path / "m.gguf", tmp_path / "mtp-m.gguf"
    without = linattn.load_model(model_files.save_gguf(reference[0], "qwen3_5", path), "numpy")
    with pytest.raises(linattn.InputError, match="no layer for multi-token prediction"):
        Engine(without, draft="mtp")
    state = without.new_state()
    without.logits(ids(5), state)
    state.save(tmp_path / "state")

    predictor_files.save_gguf(*reference, "qwen3_5", beside, is_alone=True)
    model = linattn.load_model(path, "numpy")
    assert Engine(model).scheduler.drafter
    got = model.generate([1], max_tokens=5, state=linattn.load(tmp_path / "state", "numpy"))
    assert got.tokens == without.generate([1], max_tokens=5, state=state).tokens

    del model
    beside.write_bytes(beside.read_bytes()[:-500])
    with pytest.warns(UserWarning, match=r"without its layer.*mtp-m\.gguf: it is truncated"):
        assert Engine(linattn.load_model(path, "numpy")).scheduler.drafter is None


def test_auto_leaves_tight_memory_to_the_sequences(load):
    footprint = Engine(load(), draft=None).cache.budget.footprint
    engine = Engine(load(), memory_limit=footprint.slot_bytes(1) + footprint.cache_bytes(128, 64))
    assert len(engine.generate([ids(100)], max_tokens=28)[0].tokens) == 28
