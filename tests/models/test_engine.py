"""Many requests on one model: each gets what it would get alone."""

import functools
import gc
import signal
import threading

import numpy as np
import pytest
from model_files import build, ids, logits, save

import linattn
from linattn import Engine
from linattn.api.sequence_pool import PagedKind
from linattn.engine import drafts
from linattn.engine.receiver import Receiver
from linattn.errors import OutOfMemoryError
from linattn.models.forward import Precision
from linattn.models.tracer import Tracer

KINDS = ["qwen3_5", "llama", "lfm2", "granite_h_moe", "olmo_hybrid", "falcon_h1", "kimi_linear"]
POISON = 319  # the token whose embedding is NaN in a poisoned model


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def folder(family, variant):
        built = build(
            family, seed=variant == "other", tie_word_embeddings=False, max_position_embeddings=2**15
        )
        if variant == "padded":
            built.resize_token_embeddings(384, mean_resizing=False)
        if variant == "poisoned":
            built.get_input_embeddings().weight.data[POISON] = float("nan")
        if variant == "near":
            built.lm_head.weight.data[::3] *= 0.7
        return save(built, tmp_path_factory.mktemp(family), with_text=True)

    @functools.cache
    def loaded(family="qwen3_5", backend="numpy", variant=None, dtype="float32"):
        return linattn.load_model(folder(family, variant), backend, dtype=dtype)

    return loaded


@pytest.fixture(scope="module")
def model(load):
    return load()


def finish(engine):
    """Returns the number of steps."""
    steps = 0
    while engine.busy:
        engine.step()
        steps += 1
        assert steps < 5000
    return steps


def assert_as_alone(model, request, prompt, **options):
    alone = model.generate(prompt, **options)
    if request.finish_reason == "cancelled":
        assert request.tokens == alone.tokens[: len(request.tokens)]
    else:
        assert (request.tokens, request.text, request.finish_reason) == (
            alone.tokens,
            alone.text,
            alone.finish_reason,
        )


def needed(model, tokens, draft="lookup"):
    """The bytes of one sequence's state, with drafts."""
    footprint = Engine(model, draft=draft).cache.budget.footprint
    return footprint.slot_bytes(1) + footprint.cache_bytes(tokens, 64)


def assert_likely(model, request, prompt, formats, **options):
    """Where rounding can tip a choice: the same model alone finds each token as likely."""
    if request.tokens:
        logits = model.logits(prompt + request.tokens, model.new_state(**formats))[len(prompt) - 1 : -1]
        exact = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        np.testing.assert_allclose(request.logprobs, exact[range(len(exact)), request.tokens], atol=0.15)
        if options.keys() <= {"max_tokens", "seed", "logprobs", "stop"}:
            assert (exact.max(axis=1) - request.logprobs).max() < 0.3


def drive(model, seed, draft, requests, **formats):
    rng, limit = (
        np.random.default_rng(seed),
        int(needed(model, 448, "mtp" if draft == "mtp" else "lookup") * [1, 2.5, 5, 100][seed % 4]),
    )
    most = limit * (2 if isinstance(draft, linattn.Model) else 1)
    engine = Engine(model, max_sequences=int(rng.integers(2, 7)), memory_limit=most, draft=draft, **formats)
    made, reported = {}, {}
    while len(made) < requests or engine.busy:
        while len(made) < requests and rng.random() < 0.25:
            earlier = [prompt + request.tokens for request, (prompt, _) in made.items()] or [ids(150, seed)]
            start = earlier[rng.integers(len(earlier))][: rng.choice([0, 64, 400, rng.integers(200)])][:300]
            prompt = start + ids(rng.choice([1, 2, 9, 70]), len(made)) * int(rng.integers(1, 3))
            options = {
                "max_tokens": min(int(rng.choice([0, 1, 8, 30, 70])), 448 - len(prompt)),
                "seed": len(made),
                "logprobs": 0,
            }
            options |= [{}, {}, {"temperature": 0.7, "top_k": 4}, {"repetition_penalty": 1.1}, {"stop": "e"}][
                rng.integers(5)
            ]
            made[engine.submit(prompt, **options)] = (prompt, options)
        if made and rng.random() < 0.04:
            list(made)[rng.integers(len(made))].cancel()
        reported |= {request: (len(request.tokens), request.finish_reason) for request in engine.step()}
        assert not engine.cache.pool or engine.cache.pool.nbytes <= most
    reported |= {request: (len(request.tokens), request.finish_reason) for request in engine.step()}
    for request, (prompt, options) in made.items():
        if model.dtype == "float32" and not formats:
            assert_as_alone(model, request, prompt, **options)
        assert_likely(model, request, prompt, formats, **options)
        assert reported[request] == (len(request.tokens), request.finish_reason)


@pytest.mark.parametrize("seed", range(8))
def test_random_arrivals_cancellations_prefixes_and_tight_memory(load, seed):
    family = ["qwen3_5", "qwen3_5", "llama", "qwen3_5", "lfm2", "qwen3_5", "qwen3", "qwen3"][seed]
    drive(load(family), seed, [None, "lookup", load(family, variant="near")][seed % 3], 12)


def test_the_same_on_a_device(load, api):
    model = load(backend=api)
    drive(model, 2, model, 8)


@pytest.mark.parametrize(
    "formats", [{}, {"k_format": "int8", "v_format": "fp8"}], ids=["16-bit", "quantised"]
)
def test_the_same_at_a_gpus_precision_and_with_a_quantised_cache(load, formats, monkeypatch):
    monkeypatch.setattr(Precision, "of", lambda *_: Precision("bfloat16", "bfloat16", rounds=True))
    drive(load(dtype=None), 5, "lookup", 12, **formats)


def test_a_quantised_cache_holds_more_tokens(load):
    model, limit = load("llama"), needed(load("llama"), 640)
    plain, small = (Engine(model, memory_limit=limit, k_format=x, v_format=x) for x in (None, "int8"))
    with pytest.raises(linattn.InputError, match="holds 640"):
        plain.submit(ids(1000), max_tokens=1)
    assert small.generate([ids(1000)], max_tokens=1)[0].finish_reason == "length"


def test_a_window_frees_what_it_no_longer_sees_and_a_prefix_keeps_what_it_needs(tmp_path):
    built = build("qwen3", layer_types=["sliding_attention"] * 3, sliding_window=70)
    model = linattn.load_model(save(built, tmp_path, with_text=True), "numpy")
    engine = Engine(model, memory_limit=3 * needed(model, 2048))
    assert needed(model, 2048) == needed(model, 256)
    (first,) = engine.generate([ids(1500)], max_tokens=70)
    prompt = ids(1500) + first.tokens + ids(3)
    (second,) = engine.generate([prompt], max_tokens=3)
    assert second.reused >= 1569
    assert_as_alone(model, second, prompt, max_tokens=3)


@pytest.mark.parametrize("as_messages", [False, True])
def test_the_checkpoint_at_a_users_turn_outlives_many_tool_rounds(load, as_messages):
    model = load("lfm2")
    engine = Engine(model, max_sequences=4)
    start = [{"role": "user", "content": "~" * 2600}] if as_messages else ids(2600)
    text = list(start)
    for round in range(70):
        (request,) = engine.generate([text], max_tokens=2)
        result = [{"role": "assistant", "content": "x"}, {"role": "tool", "content": f"{round}~" * 30}]
        text += result if as_messages else request.tokens + ids(80, round)
    assert len(engine.cache.checkpoints.kept) <= 64
    shared = model.tokenize(start)
    (turn,) = engine.generate([shared + ids(20, 99)], max_tokens=3)
    assert turn.reused >= len(shared) - 64
    assert_as_alone(model, turn, shared + ids(20, 99), max_tokens=3)
    lengths = sorted(each.length for each in engine.cache.checkpoints.kept if each.length > 2600)
    assert np.diff(lengths)[:8].mean() > 2 * np.diff(lengths)[-8:].mean()  # the old ones are further apart


@pytest.mark.parametrize("padded", ["model", "draft"])
def test_a_draft_model_may_be_padded_to_another_size(load, padded):
    model, draft = (load("llama", variant="padded" if x == padded else None) for x in ("model", "draft"))
    engine, prompt = Engine(model, draft=draft), [model.vocabulary - 1, *ids(20)]
    request = engine.submit(prompt, max_tokens=40, temperature=1, seed=2)
    assert finish(engine) < 35
    assert_as_alone(model, request, prompt, max_tokens=40, temperature=1, seed=2)


@pytest.mark.parametrize("failures", [1, 2, 6])
def test_an_engine_that_was_once_out_of_memory_recovers(model, monkeypatch, failures):
    engine, grow, refusals = Engine(model), PagedKind.grow, iter(range(failures))

    def failing(kind, pages):
        if kind.allocated and next(refusals, None) is not None:
            raise OutOfMemoryError("planted")
        grow(kind, pages)

    monkeypatch.setattr(PagedKind, "grow", failing)
    first = engine.generate([ids(1200, seed) for seed in range(2)], max_tokens=2)
    assert [request.finish_reason for request in first] == ["length"] * 2
    (later,) = engine.generate([ids(2400, 9)], max_tokens=2)
    assert later.finish_reason == "length"


def test_busy_answers_during_a_step_and_a_cancelled_request_stays_so(model, monkeypatch):
    engine, seen = Engine(model), []
    request, add_tokens = engine.submit(ids(5), max_tokens=1), Receiver.add_tokens

    def meanwhile():
        seen.append(engine.busy)
        request.cancel()
        seen.append(engine.busy)

    def adding(*arguments):
        thread = threading.Thread(target=meanwhile)
        thread.start()
        thread.join(30)
        add_tokens(*arguments)

    monkeypatch.setattr(Receiver, "add_tokens", adding)
    assert engine.step() == [request]
    assert (seen, request.finish_reason, request.tokens) == ([True, False], "cancelled", [])


def test_a_long_prompt_goes_in_pieces_beside_the_decodes(model):
    engine = Engine(model)
    running = engine.submit(ids(5), max_tokens=100)
    engine.step()
    long, short = (engine.submit(ids(count, 1), max_tokens=2) for count in (900, 10))
    while not long.tokens:
        assert running in engine.step()
    assert len(running.tokens) > 8 and short.finish_reason == "length"
    running.cancel()
    finish(engine)
    assert_as_alone(model, long, ids(900, 1), max_tokens=2)


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("together", [True, False])
def test_a_system_prompt_is_computed_once_or_twice(load, family, together):
    model = load(family)
    engine, prompts = Engine(model, max_sequences=4), [ids(300) + ids(70, seed) for seed in range(1, 7)]
    batches = [prompts] if together else [[prompt] for prompt in prompts]
    requests = [request for batch in batches for request in engine.generate(batch, max_tokens=3)]
    assert sum(300 - min(300, request.reused) for request in requests) <= (300 if together else 600)
    assert_as_alone(model, requests[-1], prompts[-1], max_tokens=3)


@pytest.mark.parametrize("family", ["qwen3_moe", "lfm2_moe", "falcon_h1", "nemotron_h_moe", "kimi_linear"])
def test_a_reused_prefix_gives_the_logits_of_transformers(load, family, backend):
    reference = build(family, tie_word_embeddings=False, max_position_embeddings=2**15)
    engine = Engine(load(family, backend), max_sequences=1, draft=None)
    (first,) = engine.generate([ids(70)], max_tokens=2)
    prompt = ids(70) + first.tokens + ids(3, seed=1)
    (second,) = engine.generate([prompt], max_tokens=3, logprobs=0)
    assert second.reused >= 64
    exact = logits(reference, prompt + second.tokens)[len(prompt) - 1 : -1]
    exact -= np.log(np.exp(exact).sum(axis=1, keepdims=True))
    assert second.tokens == exact.argmax(axis=1).tolist()
    np.testing.assert_allclose(second.logprobs, exact.max(axis=1), atol=1e-4)


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_a_next_turn_recomputes_at_most_64_tokens_wherever_the_answer_was_rewritten(model, draft):
    engine = Engine(model, max_sequences=1, draft=draft)
    (first,) = engine.generate([ids(200)], max_tokens=150)
    for shared in (350, 347, 290, 240, 200, 196, 140):
        prompt = (ids(200) + first.tokens)[:shared] + ids(5, shared)
        (turn,) = engine.generate([prompt], max_tokens=4)
        assert shared - 64 <= turn.reused <= shared
        assert_as_alone(model, turn, prompt, max_tokens=4)


def test_an_edit_further_back_resumes_from_the_nearest_checkpoint(model):
    engine, text, ends = Engine(model), [], []
    for turn in range(4):
        text += ids(150, turn)
        text += engine.generate([text], max_tokens=5)[0].tokens
        ends.append(len(text))
    edited = text[: ends[1] + 30] + ids(9, 9)
    (request,) = engine.generate([edited], max_tokens=4)
    assert ends[1] - 1 <= request.reused <= ends[1] + 30
    assert_as_alone(model, request, edited, max_tokens=4)


@pytest.mark.parametrize("family", KINDS)
def test_accepted_drafts_save_steps_and_change_no_token(load, family):
    model, options = load(family), {"max_tokens": 60, "temperature": 1.0, "seed": 5}
    engine = Engine(model, draft=model)
    request = engine.submit(ids(20), **options)
    assert finish(engine) < 15
    assert_as_alone(model, request, ids(20), **options)


def test_lookup_drafts_what_followed_before(model):
    answer = model.generate(ids(9), max_tokens=40).tokens
    sequence = model.sequence([*answer, 0, *answer[:4]], {})
    assert list(drafts.Lookup().propose({sequence: 5})[sequence]) == answer[4:9]
    # The bytes of these three also occur across the borders of other tokens.
    assert not drafts.Lookup().propose({model.sequence([0, 256, 256, 256, 0, 1, 1, 1], {}): 5})


def test_sampling_with_drafts_keeps_the_models_distribution(load):
    """The second token is the first to be drafted. It is held to probabilities worked out from the logits."""
    model, draws, prompt = load("llama"), 600, ids(3)

    def likeliest(tokens):
        logits = model.logits(tokens)[-1].astype(float)
        top = np.argsort(logits)[-3:]
        return dict(zip(top.tolist(), np.exp(logits[top]) / np.exp(logits[top]).sum(), strict=True))

    exact = {(a, b): p * q for a, p in likeliest(prompt).items() for b, q in likeliest([*prompt, a]).items()}
    engine = Engine(model, draft=load("llama", variant="near"))
    requests = [engine.submit(prompt, max_tokens=3, top_k=3, seed=seed) for seed in range(draws)]
    gains = set()
    while engine.busy:
        before = {request: len(request.tokens) for request in requests}
        gains |= {len(request.tokens) - 1 for request in engine.step() if before[request] == 1}
    assert gains == {1, 2}  # drafts were rejected, and accepted
    pairs = [tuple(request.tokens[:2]) for request in requests]
    assert set(pairs) <= exact.keys()
    assert sum((pairs.count(pair) - draws * p) ** 2 / (draws * p) for pair, p in exact.items()) < 26


def test_drafts_that_are_never_accepted_become_rare(load, model, monkeypatch):
    proposals, note = [], drafts.PacedDrafter.note
    monkeypatch.setattr(drafts.PacedDrafter, "note", lambda *given: proposals.append(note(*given)))
    (request,) = Engine(model, draft=load(variant="other")).generate([ids(9)], max_tokens=120)
    assert 2 <= len(proposals) <= 6
    assert_as_alone(model, request, ids(9), max_tokens=120)


def test_device_memory_stays_under_the_limit_and_requests_are_set_aside(model):
    limit, prompts = 3 * needed(model, 256), [ids(60, seed) for seed in range(4)]
    engine = Engine(model, memory_limit=limit)
    requests = [engine.submit(prompt, max_tokens=330) for prompt in prompts]
    was_set_aside = False
    while engine.busy:
        engine.step()
        pool = engine.cache.pool
        held = {buffer for buffers in pool._parked.values() for buffer in buffers}
        held |= {buffer for layer in pool.layers for buffer in layer.held.store.buffers}
        assert sum(buffer.memory.nbytes for buffer in held) <= limit
        was_set_aside |= any(request.tokens for request in engine.scheduler.waiting)
    assert was_set_aside
    assert_as_alone(model, requests[-1], prompts[-1], max_tokens=330)


def test_a_request_that_can_never_fit_is_refused_and_one_with_no_length_ends_where_the_memory_does(model):
    engine = Engine(model, memory_limit=needed(model, 128), draft="lookup")
    with pytest.raises(linattn.InputError, match=r"129 tokens.*holds 128"):
        engine.submit(ids(100), max_tokens=29)
    (request,) = engine.generate([ids(100)])
    assert (len(request.tokens), request.finish_reason) == (28, "length")


def test_memory_is_flat_over_many_requests(load):
    model = load("lfm2")
    engine, used = Engine(model, max_sequences=8), []
    for turn in range(4):
        engine.generate([ids(3, 100 * turn + seed) for seed in range(100)], max_tokens=2)
        gc.collect()
        used.append((model.device.memory_bytes(), len(engine.cache.checkpoints.kept)))
    assert used[3][0] <= 1.01 * used[1][0] and used[3][1] == used[1][1]


@pytest.mark.parametrize("family", KINDS[:2])
def test_a_nan_ends_only_its_own_request(load, family):
    model, clean = load(family, variant="poisoned"), [token % POISON for token in ids(120)]
    prompts = [[*clean[:100], POISON, 1], clean, clean[:7], [POISON] * 70, [*clean[:99], 5]] * 2
    requests = Engine(model, max_sequences=3, draft="lookup").generate(prompts, max_tokens=6)
    for request, prompt in zip(requests, prompts, strict=True):
        if POISON in prompt:
            assert request.finish_reason == "error" and "not finite" in str(request.error)
        else:
            assert_as_alone(model, request, prompt, max_tokens=6)
    with pytest.raises(linattn.BackendError, match="not finite"):
        model.generate([POISON])


def test_interrupts_harm_no_request(model):
    engine, rng, interrupts = Engine(model, max_sequences=3, draft="lookup"), np.random.default_rng(0), 0
    requests = [engine.submit(ids(9, seed), max_tokens=30) for seed in range(5)]
    old = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        while engine.busy:
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 4e-3))
                for _ in range(10**5):  # not for ever: Python drops an interrupt that lands in a finaliser
                    "".join(request.text for request in engine.step())
            except KeyboardInterrupt:
                interrupts += 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, old)
    assert interrupts > 10
    for seed, request in enumerate(requests):
        assert_as_alone(model, request, ids(9, seed), max_tokens=30)


def test_an_interrupt_while_a_pass_is_traced(tmp_path, monkeypatch):
    model = linattn.load_model(save(build("llama"), tmp_path, with_text=True), "numpy", dtype="float32")
    run = Tracer.run
    engine = Engine(model)
    request = engine.submit(ids(9), max_tokens=3)

    def interrupted(*arguments, **params):
        outputs = run(*arguments, **params)
        signal.raise_signal(signal.SIGALRM)  # its handler is given this frame, with the outputs
        return outputs

    old = signal.signal(signal.SIGALRM, signal.default_int_handler)  # a background sequence ignores SIGINT
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Tracer, "run", interrupted)
            engine.step()
    finally:
        signal.signal(signal.SIGALRM, old)
    while engine.busy:
        engine.step()
    assert_as_alone(model, request, ids(9), max_tokens=3)


@pytest.mark.parametrize("method", ["submit", "allocate"])
def test_requests_go_on_after_a_drivers_failures(model, monkeypatch, method):
    engine, driver, calls = Engine(model, draft=model), model.device.runtime.driver, []
    requests = [engine.submit(ids(80, seed), max_tokens=30) for seed in range(3)]
    working = getattr(driver, method)
    model.device.trim()

    def failing(*arguments):
        calls.append(None)
        if len(calls) in (2, 3, 21, 22, 43, 44):
            raise OutOfMemoryError("planted")
        return working(*arguments)

    monkeypatch.setattr(driver, method, failing)
    while engine.busy:
        try:
            engine.step()
        except linattn.BackendError as error:
            assert "planted" in str(error)
    assert len(calls) > 44
    for seed, request in enumerate(requests):
        assert_as_alone(model, request, ids(80, seed), max_tokens=30)


@pytest.mark.parametrize(
    ("act", "complaint"),
    [
        (lambda model: Engine("name"), "load_model"),
        (lambda model: Engine(model, max_sequences=0), "max_sequences"),
        (lambda model: Engine(model, memory_limit=-1), "memory_limit"),
        (lambda model: Engine(model, draft="ngram"), "lookup"),
        (lambda model: Engine(model, memory_limit=0).submit([1]), "holds 0"),
        (lambda model: Engine(model).submit([1], state=model.new_state()), "state"),
        (lambda model: Engine(model).generate("one prompt"), "list of prompts"),
    ],
)
def test_bad_arguments_are_named(model, act, complaint):
    with pytest.raises(linattn.InputError, match=complaint):
        act(model)


def test_one_bad_prompt_submits_none(model):
    engine = Engine(model)
    with pytest.raises(linattn.InputError, match="320"):
        engine.generate([[1], [320]])
    assert not engine.busy and engine.step() == []
