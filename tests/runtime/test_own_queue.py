"""A caller's own OpenCL queue, and pyopencl arrays in and out."""

import gc
import weakref

import machine
import ml_dtypes
import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.tools
import pytest

import linattn
from linattn.accuracy import relative_error
from linattn.dtypes import TOLERANCES
from linattn.operators.base import OPS

RULE = "gated_delta_rule"
COMPLETE = cl.command_execution_status.COMPLETE


@pytest.fixture(scope="module")
def queue():
    return cl.CommandQueue(cl.Context([machine.open_device("opencl").info.handle]))


def drawn(seed, dtype=np.float32, **shapes):
    rng = np.random.default_rng(seed)
    return {name: rng.uniform(-0.3, 0.3, shape).astype(dtype) for name, shape in shapes.items()}


def rule(seed=0, tokens=3, dtype=np.float32):
    heads = (1, tokens, 2)
    return drawn(seed, dtype, q=(*heads, 8), k=(*heads, 8), v=(*heads, 8), g=heads, beta=heads)


def send(queue, inputs, allocator=None):
    """NumPy cannot export bfloat16 as a buffer, so the arrays travel as integers."""
    return {
        name: cl.array.to_device(queue, x.view(f"u{x.itemsize}"), allocator).view(x.dtype)
        for name, x in inputs.items()
    }


def fetch(array):
    return array.view(f"u{array.dtype.itemsize}").get().view(array.dtype)


def assert_right(results, inputs, op=RULE, **params):
    expected = OPS[op].reference(**inputs, **params)
    for name, result in results.items():
        assert isinstance(result, cl.array.Array)
        assert relative_error(fetch(result), expected[name]) < TOLERANCES[results["out"].dtype]


def host_bytes(size, past_alignment):
    block = np.zeros(size + 256, np.uint8)
    return block[-block.ctypes.data % 128 + past_alignment :][:size]


def in_host_memory(queue, x, past_alignment=0):
    data = host_bytes(x.nbytes, past_alignment)
    data[:] = x.ravel().view(np.uint8)
    buffer = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=data)
    return cl.array.Array(queue, x.shape, x.dtype, data=buffer), weakref.ref(data)


def test_a_queue_is_one_device_however_it_is_named(queue):
    device = linattn.device(queue)
    assert linattn.device(cl.CommandQueue.from_int_ptr(queue.int_ptr)) is device
    assert linattn.device(device.spec) is device
    assert (device.backend, device.name) == ("opencl", queue.device.name.strip())
    assert linattn.device(cl.CommandQueue(queue.context)) is not device


def test_the_device_lives_as_long_as_its_queue(queue):
    other = cl.CommandQueue(queue.context)
    linattn.run(RULE, send(other, rule()), other)["out"].get()
    device = weakref.ref(linattn.device(other))
    gc.collect()
    assert device() is not None
    del other
    gc.collect()
    assert device() is None


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_arrays_go_in_and_out_with_no_copy(queue, dtype, monkeypatch):
    inputs = rule(dtype=dtype)
    arrays = send(queue, inputs)
    linattn.run(RULE, arrays)  # planning uploads tables
    with monkeypatch.context() as patched:
        patched.delattr(cl, "enqueue_copy")
        results = linattn.run(RULE, arrays)
    assert_right(results, inputs)
    assert results["out"].queue is queue
    assert all(np.array_equal(fetch(arrays[name]), x) for name, x in inputs.items())


def test_kinds_of_array_mix(queue):
    inputs = rule()
    mixed = send(queue, inputs) | {"g": inputs["g"], "k": linattn.asarray(inputs["k"], queue)}
    mixed["v"] = mixed["v"].with_queue(None)
    assert_right(linattn.run(RULE, mixed, queue), inputs)
    assert type(linattn.run(RULE, inputs, queue)["out"]) is np.ndarray


def test_offsets_are_read_from_the_device(queue):
    inputs = rule() | {"cu_seqlens": np.array([0, 1, 3])}
    assert_right(linattn.run(RULE, send(queue, inputs)), inputs)


def test_no_tokens(queue):
    inputs = rule(tokens=0) | drawn(1, initial_state=(1, 2, 8, 8))
    results = linattn.run(RULE, {name: cl.array.to_device(queue, x) for name, x in inputs.items()})
    assert results["out"].get().shape == (1, 0, 2, 8)
    np.testing.assert_array_equal(results["final_state"].get(), inputs["initial_state"])


@pytest.mark.parametrize("features", [{"cpu"}, set()], ids=["cpu", "portable"])
@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        (RULE, rule()),
        (RULE, drawn(0, np.float16, q=(1, 1, 1, 5), k=(1, 1, 1, 5), v=(1, 1, 1, 3), beta=(1, 1, 1))),
        ("short_conv", drawn(0, bcx=(1, 5, 21), conv_weight=(7, 3), conv_state=(1, 7, 2))),
        ("attention", drawn(0, q=(1, 3, 2, 8), k=(1, 5, 1, 8), v=(1, 5, 1, 6), mask=(3, 5))),
    ],
    ids=["rule", "odd step", "short_conv", "attention"],
)
def test_arrays_may_lie_in_one_arena_among_nans(queue, features, op, inputs):
    arena = cl.array.to_device(queue, np.full(8192, 255, np.uint8))
    views, start = {}, 16
    for name, x in inputs.items():
        views[name] = arena[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
        views[name].set(x)
        start += x.nbytes // 32 * 32 + 32
    device = linattn.device(queue).variant(features=frozenset(features))
    assert_right(linattn.run(op, views, device), inputs, op)


def test_a_state_advances_through_views_of_one_array(queue):
    whole, state = rule(tokens=6), linattn.RecurrentState()
    arrays = send(queue, {name: whole[name] for name in "qkv"})
    outs = []
    for t in range(6):
        step = {name: arrays.get(name, x)[:, t : t + 1] for name, x in whole.items()}
        outs.append(linattn.run(RULE, step, state=state)["out"])
    out = np.concatenate([x.get() for x in outs], 1)
    assert relative_error(out, OPS[RULE].reference(**whole)["out"]) < 2e-5


def test_a_replay_reads_the_arrays_anew_as_a_cache_grows(queue, tmp_path):
    whole, cache = drawn(0, q=(1, 70, 2, 8), k=(1, 70, 1, 8), v=(1, 70, 1, 8)), linattn.KVCache()
    arrays = send(queue, {name: x[:, :1] for name, x in whole.items()})
    with linattn.record() as step:
        out = linattn.run("attention", arrays, state=cache, causal=True)["out"]
    outs = [out.get()]
    for t in range(1, 70):
        for name, x in whole.items():
            arrays[name].set(x[:, t : t + 1].copy())
        step.replay()
        outs.append(out.get())
    expected = OPS["attention"].reference(**whole, causal=True)["out"]
    assert relative_error(np.concatenate(outs, 1), expected) < 2e-5
    cache.save(tmp_path / "cache")
    np.testing.assert_array_equal(linattn.load(tmp_path / "cache", queue).arrays()["k"], whole["k"])


def test_launches_on_pyopencl_arrays_can_be_timed(queue):
    with linattn.device(queue).runtime.profile() as profile:
        results = linattn.run(RULE, send(queue, rule()))
    assert profile.times
    assert_right(results, rule())


@pytest.mark.parametrize("pooled", [False, True])
def test_dropped_inputs_are_neither_kept_nor_confused(queue, pooled):
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    results = [linattn.run(RULE, send(queue, rule(seed), pool if pooled else None)) for seed in range(12)]
    assert pool.active_blocks == 0
    for seed, result in enumerate(results):
        assert_right(result, rule(seed))


def test_an_output_keeps_its_memory_while_any_view_lives(queue):
    device, arrays = linattn.device(queue), send(queue, rule())
    linattn.run(RULE, arrays)
    gc.collect()
    before = device.memory_bytes()
    view = linattn.run(RULE, arrays)["out"][0, 1]
    expected = view.get()
    device.trim()
    for _ in range(3):
        linattn.run(RULE, send(queue, rule(1)))
    np.testing.assert_array_equal(view.get(), expected)
    held = device.memory_bytes()
    del view
    assert device.memory_bytes() < held
    assert device.memory_bytes() <= before


def test_host_memory_outlives_the_launches_that_read_it(queue):
    inputs, gate = rule(), cl.UserEvent(queue.context)
    arrays = send(queue, inputs)
    linattn.run(RULE, arrays)
    arrays["v"], memory = in_host_memory(queue, inputs["v"])
    arrays["v"].add_event(gate)
    try:
        results = linattn.run(RULE, arrays)
        del arrays
        assert memory() is not None
    finally:
        gate.set_status(COMPLETE)
    linattn.device(queue).synchronize()
    assert memory() is None
    assert_right(results, inputs)


@pytest.mark.parametrize("replayed", [False, True])
def test_events_order_work_across_queues(queue, replayed):
    other, gate = cl.CommandQueue(queue.context), cl.UserEvent(queue.context)
    inputs = rule()
    arrays = send(queue, inputs | {"v": np.zeros_like(inputs["v"])})
    source = cl.array.to_device(queue, inputs["v"])
    with linattn.record() as recording:
        results = linattn.run(RULE, arrays)
    queue.finish()
    arrays["v"].add_event(cl.enqueue_copy(other, arrays["v"].data, source.data, wait_for=[gate]))
    try:
        if replayed:
            recording.replay()
        else:
            results = linattn.run(RULE, arrays)
        assert [event.command_execution_status > COMPLETE for event in results["out"].events] == [True]
    finally:
        gate.set_status(COMPLETE)
    assert_right({name: x.with_queue(other) for name, x in results.items()}, inputs)


def test_asarray_shares_the_memory_of_a_pyopencl_array(queue):
    inputs = rule()
    arrays = send(queue, inputs)
    steps = cl.array.zeros(queue, (2, *inputs["v"].shape), np.float32)
    shared = linattn.asarray(steps[1])
    shared.write(inputs["v"])
    np.testing.assert_array_equal(steps.get(), [0 * inputs["v"], inputs["v"]])
    np.testing.assert_array_equal(shared.numpy(), inputs["v"])
    assert_right(linattn.run(RULE, arrays | {"v": shared}), inputs)
    np.testing.assert_array_equal(linattn.asarray(arrays["q"], "numpy").numpy(), inputs["q"])


def _placed(queue, x, size=1024, flags=cl.mem_flags.READ_WRITE, context=None, **layout):
    buffer = cl.Buffer(context or queue.context, flags, size)
    return cl.array.Array(queue, x.shape, x.dtype, data=buffer, **layout)


def _in_svm(queue, x):
    if not getattr(queue.device, "svm_capabilities", 0):
        pytest.skip("the device has no shared virtual memory")
    return cl.array.empty(
        queue, x.shape, x.dtype, allocator=cl.tools.SVMAllocator(queue.context, queue=queue)
    )


REFUSED = {
    "has type float64": lambda queue, x: cl.array.to_device(queue, x.astype(float)),
    "strides .* expected a C-contiguous": lambda queue, x: _placed(queue, x, order="F"),
    "strides .*128.* expected a C-contiguous": lambda queue, x: _placed(queue, x, strides=(384, 128, 32, 4)),
    "starts at byte 4 .* multiple of 16": lambda queue, x: _placed(queue, x, offset=4),
    "spans bytes 16 to 208 of a buffer of 200": lambda queue, x: _placed(queue, x, 200, offset=16),
    "WRITE_ONLY": lambda queue, x: _placed(queue, x, flags=cl.mem_flags.WRITE_ONLY),
    "another OpenCL context": lambda queue, x: _placed(queue, x, context=cl.Context([queue.device])),
    "another queue": lambda queue, x: cl.array.to_device(cl.CommandQueue(queue.context), x),
    "not aligned to 16": lambda queue, x: in_host_memory(queue, x, 4)[0],
    "SVM.*expected an OpenCL buffer": _in_svm,
}


@pytest.mark.parametrize("complaint", REFUSED)
def test_an_array_that_kernels_cannot_read_is_refused(queue, complaint):
    inputs, state = rule(), linattn.RecurrentState()
    arrays = send(queue, inputs) | {"v": REFUSED[complaint](queue, inputs["v"])}
    with pytest.raises(linattn.InputError, match=f"^v .*{complaint}"):
        linattn.run(RULE, arrays, queue, state=state)
    assert state.lengths == ()


@pytest.mark.parametrize("backend", ["opencl", "numpy"])
def test_arrays_are_refused_on_a_device_that_is_not_their_queue(queue, backend):
    with pytest.raises(linattn.InputError, match=r"is a pyopencl array.*pass the array's queue as backend"):
        linattn.run(RULE, send(queue, rule()), backend)


def test_an_out_of_order_queue_is_refused(queue):
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    if not queue.device.queue_properties & unordered:
        pytest.skip("the device has no out-of-order queues")
    with pytest.raises(linattn.InputError, match="out-of-order queue; expected an in-order"):
        linattn.device(cl.CommandQueue(queue.context, properties=unordered))


def test_a_failed_event_is_reported_and_the_state_stays(queue):
    arrays, state, failed = send(queue, rule()), linattn.RecurrentState(), cl.UserEvent(queue.context)
    linattn.run(RULE, arrays, state=state)
    failed.set_status(-5)
    arrays["k"].events.append(failed)
    with pytest.raises(linattn.BackendError, match="failed with -"):
        linattn.run(RULE, arrays, state=state)
    assert state.lengths == (3,)
