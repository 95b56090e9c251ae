"""Models that are larger than the device: caches of experts, overflow, and matrices in pieces."""

import json

import machine
import model_files
import numpy as np
import predictor_files
import pytest
from model_files import ids
from test_engine import drive

import linattn
from linattn import Engine
from linattn.check.variants import Planner
from linattn.engine import loading
from linattn.operators.experts.cache import ASSIGN, FETCH

EXPERTS, LAYERS = 8, 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    kinds = ["linear_attention", "full_attention"] * (LAYERS // 2)
    model = model_files.build("qwen3_5_moe", num_experts=EXPERTS, num_hidden_layers=LAYERS, layer_types=kinds)
    return model_files.save(model, tmp_path_factory.mktemp("experts"))


def room_for(source, experts):
    """The `device_memory` that leaves a cache for so many experts of each of the two kinds of matrix."""
    uses = loading.planned(source, None, None).network.uses()
    one_of_each = sum({use.name: use.nbytes // use.experts for use in uses if use.experts}.values())
    return sum(use.nbytes for use in uses if not use.experts and not use.is_looked_up) + experts * one_of_each


def load(source, backend, experts=None):
    room = None if experts is None else room_for(source, experts)
    return linattn.load_model(source, backend, dtype="float32", device_memory=room)


def counts(model):
    return np.sum([cache.counts() for cache in model.decoder.network.caches], axis=0)


@pytest.mark.parametrize("experts", [0, 1, 3, 2 * EXPERTS + 2])
def test_logits_have_the_same_bits_whatever_is_cached(folder, backend, experts):
    whole, cached = load(folder, backend), load(folder, backend, experts)
    assert len(cached.decoder.network.caches) == (0 if not experts else 4 if experts > EXPERTS else 2)
    states = [whole.new_state(), cached.new_state()]
    for seed, count in enumerate([72, 1, 1, 3, 1, 72]):
        tokens = ids(count, seed)
        np.testing.assert_array_equal(cached.logits(tokens, states[1]), whole.logits(tokens, states[0]))


@pytest.mark.parametrize("family", ["nemotron_h_moe", "kimi_linear"])
@pytest.mark.parametrize("experts", [-2, 3])
def test_experts_without_a_gate_and_the_matrices_of_heads_may_stay_on_the_host(family, experts, tmp_path):
    source = model_files.save(model_files.build(family), tmp_path)
    whole, parted = load(source, "numpy"), load(source, "numpy", experts)
    assert bool(parted.decoder.network.caches) == (experts > 0)
    np.testing.assert_array_equal(parted.logits(ids(20)), whole.logits(ids(20)))


@pytest.mark.parametrize("experts", [3, 2 * EXPERTS])
def test_a_prompt_fetches_each_expert_at_most_once(folder, experts):
    model = load(folder, "numpy", experts)
    model.generate(ids(300), max_tokens=1)
    assert 0 < counts(model)[1] <= 2 * LAYERS * EXPERTS


def test_experts_in_use_stay_and_a_prompt_leaves_most_of_them(folder):
    model = load(folder, "numpy", 3 * EXPERTS)

    def fetched(tokens):
        before = counts(model)[1]
        model.logits(tokens)
        return counts(model)[1] - before

    assert fetched([5]) == 2 * LAYERS * 2
    assert fetched([5]) == 0
    fetched(ids(300))
    assert fetched(ids(300, 1)) < 0.75 * 2 * LAYERS * EXPERTS


def test_a_prompts_experts_are_fetched_beside_the_layer_before(folder):
    planner = Planner(machine.lavapipe(matrix=False))
    submissions = []
    planner.runtime.watcher = submissions.append
    model = load(folder, planner, 2 * EXPERTS)
    submissions.clear()
    model.logits(ids(300))
    steps = [pair for each in submissions for pair in zip(*each, strict=True)]
    names = [launch.kernel.name for launch, _ in steps]
    assigns = [at for at, (launch, _) in enumerate(steps) if launch.kernel is ASSIGN]
    routes = [at for at, name in enumerate(names) if name == "experts_route"]
    assert len(assigns) == 2 * LAYERS and assigns[3] < routes[0] < assigns[4] < routes[1]
    after_fetches = [steps[at + 1] for at, (launch, _) in enumerate(steps) if launch.kernel is FETCH]
    beside = [
        not dispatch.barrier for launch, dispatch in after_fetches if launch.kernel not in (FETCH, ASSIGN)
    ]
    assert len(beside) > 3 * LAYERS and np.mean(beside) > 0.75


@pytest.fixture(scope="module")
def drafting(tmp_path_factory):
    return predictor_files.save(
        *predictor_files.build("qwen3_5_moe", 0.002), tmp_path_factory.mktemp("drafts")
    )


def test_batches_and_drafts_with_room_for_a_few_experts(drafting, backend):
    model = load(drafting, backend, 3)
    assert Engine(model).scheduler.drafter is None
    drive(model, 3, "mtp", 4)
    assert counts(model)[1] > 0


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_dense_models_overflow_stays_on_the_host_and_is_not_counted(tmp_path, backend, share):
    source = model_files.save(model_files.build("qwen3_5", hidden_size=64, intermediate_size=512), tmp_path)

    def used():
        backend.trim()
        return backend.memory_bytes()

    start = used()
    whole = linattn.load_model(source, backend, dtype="float32")
    nbytes, middle = whole.decoder.network.nbytes, used()
    split = linattn.load_model(source, backend, dtype="float32", device_memory=int(share * nbytes))
    assert used() - middle <= middle - start - (0.97 - share) * nbytes
    assert "in host memory" in split.placement and "host" not in whole.placement
    for tokens in (ids(1), ids(80)):
        np.testing.assert_array_equal(split.logits(tokens), whole.logits(tokens))


@pytest.mark.parametrize("experts", [None, 3])
def test_matrices_may_be_larger_than_an_allocation(tmp_path, backend, experts):
    reference = model_files.build("qwen3_5_moe", num_experts=7, moe_intermediate_size=200, vocab_size=2100)
    source = model_files.save(reference, tmp_path)
    model = load(source, backend.variant(max_allocation_bytes=2**17), experts)
    pieces = [
        x.buffer.parts for each in model.decoder.network.body for x in each.weights.values() if x.storage
    ]
    assert max(map(len, pieces)) >= 4
    np.testing.assert_allclose(
        model.logits([1, 2099, 1050]), model_files.logits(reference, [1, 2099, 1050]), atol=1e-4
    )


@pytest.fixture
def gpu(monkeypatch):
    """Makes NumPy's device a GPU with memory of its own, of which so many bytes are free."""

    def pretend(free, host_free=2**40, reads_across_bus=True):
        monkeypatch.setattr(loading, "is_discrete", lambda _: True)
        monkeypatch.setattr(loading, "device_free", lambda _: free)
        monkeypatch.setattr(loading, "host_free", lambda _: host_free)
        monkeypatch.setattr(linattn.device("numpy").runtime.driver, "reads_across_bus", reads_across_bus)

    return pretend


@pytest.mark.quick
def test_a_model_that_does_not_fit_runs_with_no_option_and_says_where_it_went(folder, gpu):
    want = load(folder, "numpy").generate(ids(9), max_tokens=9).tokens
    gpu(room_for(folder, 5) * 4 // 3)
    with pytest.warns(
        UserWarning, match=r"larger than the device: .* on NumPy, .*cache for 1\d% .* in host memory"
    ):
        model = load(folder, "numpy")
    assert model.generate(ids(9), max_tokens=9).tokens == want


@pytest.mark.quick
@pytest.mark.parametrize(
    ("host", "cause"),
    [({"host_free": 999}, "the host for 999 bytes"), ({"reads_across_bus": False}, "vulkan")],
)
def test_a_model_too_large_for_both_memories_is_refused_before_any_is_taken(folder, gpu, host, cause):
    gpu(room_for(folder, 5), **host)
    pool = linattn.device("numpy").runtime.pool
    before = pool.allocations
    with pytest.raises(linattn.BackendError, match=rf"needs \d+ bytes.*{cause}"):
        load(folder, "numpy")
    assert pool.allocations == before


@pytest.mark.quick
@pytest.mark.parametrize("room", [-1, 1.5, "8G"])
def test_a_bad_device_memory_is_refused(folder, room):
    with pytest.raises(linattn.InputError, match="device_memory"):
        linattn.load_model(folder, "numpy", device_memory=room)


def test_free_memory_is_what_the_driver_reports():
    adapter = machine.lavapipe(matrix=True).info.handle
    assert adapter.features.has_budget
    assert 0 < adapter.free_bytes(is_local=True) <= machine.lavapipe(matrix=True).runtime.driver.total_bytes()


def test_the_benchmark_gives_hit_rates(folder):
    options = ["--model", folder, "--backend", "numpy", "--device-memory", str(room_for(folder, 2 * EXPERTS))]
    done = machine.python(
        "-m", "linattn.cli.bench", *options, "--workload=hits-0", "--workload=hits-90", "--json"
    )
    even, planted = json.loads(done.stdout)["results"]
    assert even["ok"] and planted["ok"]
    assert 0.3 < even["hit_rate"] < 0.6 and 0.8 < planted["hit_rate"] < 0.97


UNDER_VALIDATION = """
import sys, linattn
model = linattn.load_model(sys.argv[1], sys.argv[2], dtype="float32", device_memory=int(sys.argv[3]))
answers = linattn.Engine(model, draft="mtp").generate([list(range(40)), [7]], max_tokens=8)
print([answer.tokens for answer in answers])
"""


@pytest.mark.parametrize("experts", [2, 9])
def test_the_validation_layer_finds_no_hazard(drafting, validation, experts):
    spec = machine.lavapipe(matrix=False).spec
    done = machine.python(
        "-c", UNDER_VALIDATION, drafting, spec, str(room_for(drafting, experts)), env=validation
    )
    want = Engine(load(drafting, "numpy"), draft=None).generate([list(range(40)), [7]], max_tokens=8)
    assert (done.stderr, done.stdout.strip()) == ("", str([answer.tokens for answer in want]))
