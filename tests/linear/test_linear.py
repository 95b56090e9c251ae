"""`linear` and `embedding` against the weights as the gguf package decodes them."""

import gguf
import numpy as np
import pytest

import linattn
from linattn.accuracy import relative_error
from linattn.operators.linear.formats import FORMATS, random_blocks


def weights(format, rows, depth):
    blocks = random_blocks(np.random.default_rng(0), format, rows, depth)
    return blocks, gguf.dequantize(blocks, gguf.GGMLQuantizationType[format.upper()]).reshape(rows, depth)


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


@pytest.mark.quick
@pytest.mark.parametrize("format", FORMATS)
def test_a_format_is_held_exactly_and_stays_compressed(format):
    blocks, exact = weights(format, 37, 2048)
    weight = linattn.asarray(blocks, "numpy", format=format)
    assert (
        weight.shape == exact.shape
        and weight.buffer.nbytes <= (1.15 if FORMATS[format].is_small else 1.12) * blocks.nbytes
    )
    np.testing.assert_array_equal(weight.numpy(), exact, strict=True)
    out = linattn.run("linear", {"x": normal(2, 3, 2048), "weight": weight, "bias": normal(37)})["out"]
    assert relative_error(out.numpy(), normal(2, 3, 2048).astype(float) @ exact.T + normal(37)) < 2e-5


@pytest.mark.parametrize("format", [name for name, format in FORMATS.items() if format.is_small])
def test_a_small_format_stays_small_at_any_depth_and_has_every_entry_of_its_codebook(format):
    block, nbytes, layout, _ = FORMATS[format]
    assert all(layout.row_bytes(depth) <= 1.15 * depth / block * nbytes for depth in range(256, 2**15, 256))
    blocks, exact = weights(format, 300, 768)
    np.testing.assert_array_equal(linattn.asarray(blocks, "numpy", format=format).numpy(), exact)
    assert 0.05 < exact.std() * 768**0.5 < 3


def test_a_matrix_may_be_larger_than_a_binding(backend):
    device = backend.variant(max_binding_bytes=2**15)
    blocks, exact = weights("q6_k", 500, 512)
    weight, ids = linattn.asarray(blocks, device, format="q6_k"), np.array([499, 0, 250], np.int32)
    out = linattn.run("linear", {"x": normal(1, 512), "weight": weight}, device)["out"]
    assert relative_error(out.numpy(), normal(1, 512).astype(float) @ exact.T) < 2e-5
    rows = linattn.run("embedding", {"weight": weight, "ids": ids}, device)["out"]
    np.testing.assert_array_equal(rows.numpy(), exact[ids])


def test_a_matrix_may_be_larger_than_an_allocation(backend):
    device = backend.variant(max_allocation_bytes=2**15)
    blocks, exact = weights("iq3_s", 500, 512)
    weight, x = linattn.asarray(blocks, device, format="iq3_s"), normal(2, 512)
    assert len(weight.buffer.parts) == 4
    np.testing.assert_array_equal(linattn.asarray(weight[101:303], "numpy").numpy(), exact[101:303])
    for rows in (slice(None), slice(3, 499), slice(130, 134)):
        out = linattn.run("linear", {"x": x, "weight": weight[rows]}, device)["out"]
        assert relative_error(out.numpy(), x.astype(float) @ exact[rows].T) < 2e-5
    ids = np.array([499, 0, 250], np.int32)
    np.testing.assert_array_equal(
        linattn.run("embedding", {"weight": weight, "ids": ids}, device)["out"].numpy(), exact[ids]
    )


@pytest.mark.parametrize("device", ["vulkan", "vulkan-matrix"], indirect=True)
def test_rounding_x_keeps_float32s_range(device):
    scales = np.float32([1e-25, 1, 1e25, 0] * 35)[:, None]
    x, weight = normal(140, 256) * scales, normal(24, 256) * np.float32(1e6)
    out = linattn.run("linear", {"x": x, "weight": weight}, device, round_x=True)["out"]
    assert max(map(relative_error, out, x.astype(float) @ weight.T)) < 2e-3


def test_an_id_outside_the_table_is_refused_or_gives_nan(backend):
    inputs = {"weight": normal(5, 8), "ids": np.array([4, 5, -1], np.int32)}
    with pytest.raises(linattn.InputError, match="5 rows"):
        linattn.run("embedding", inputs, backend)
    out = linattn.run("embedding", inputs | {"ids": linattn.asarray(inputs["ids"], backend)}, backend)["out"]
    assert np.isnan(out.numpy()).all(axis=1).tolist() == [False, True, True]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: linattn.asarray(np.zeros((2, 143), np.uint8), "numpy", format="q4_k"), "144 bytes"),
        (lambda: linattn.asarray(np.zeros((2, 144), np.uint8), "numpy", format="q9"), "q9"),
        (lambda: linattn.run("linear", {"x": normal(1, 8), "weight": normal(4, 9)}, "numpy"), "weight"),
        (lambda: linattn.run("rms_norm", {"x": normal(1, 8)}, "numpy", gate_first=True), "without gate"),
        (lambda: linattn.run("rms_norm", {"x": normal(3, 8), "weight": normal(2, 8)}, "numpy"), "weight"),
        (
            lambda: linattn.run(
                "linear", {"x": normal(1, 8), "weight": normal(4, 8)}, beta_activation="softplus"
            ),
            "without rates",
        ),
        (
            lambda: linattn.run(
                "rms_norm", {"x": linattn.asarray(weights("q8_0", 2, 32)[0], "numpy", format="q8_0")}
            ),
            "q8_0",
        ),
    ],
)
def test_bad_arguments_are_refused(call, complaint):
    with pytest.raises(linattn.InputError, match=complaint):
        call()


@pytest.mark.parametrize(("sections", "rows"), [((3, 9), 2), ((4,) * 5, 2), ((4, 8), 300)])
def test_sections_and_gates_that_one_launch_cannot_make(backend, sections, rows):
    device, width = backend.variant(max_binding_bytes=2**15), sum(sections)
    blocks, exact = weights("q8_0", width + 6, 64)
    inputs = {"x": normal(rows, 64), "weight": linattn.asarray(blocks, device, format="q8_0")}
    inputs |= {"bias": normal(width + 6), "rates": normal(3)}
    found = linattn.run("linear", inputs, device, sections=sections)
    *parts, a, b = np.split(
        inputs["x"].astype(float) @ exact.T + inputs["bias"], np.cumsum([*sections, 3]), 1
    )
    expected = {"out": np.concatenate([part.ravel() for part in parts])}
    expected |= {"g": inputs["rates"] * np.logaddexp(0, a), "beta": 1 / (1 + np.exp(-b))}
    assert all(relative_error(found[name].numpy(), expected[name]) < 2e-5 for name in expected)


@pytest.mark.parametrize("format", FORMATS)
def test_a_device_holds_the_very_bytes_that_numpy_does(api, format):
    blocks, exact = weights(format, 5, 768 if FORMATS[format].block > 32 else 96)
    theirs, ours = (linattn.asarray(blocks, device, format=format) for device in ("numpy", api))
    np.testing.assert_array_equal(ours.numpy(), exact)
    held = [x.device.runtime.read(x.buffer, (x.buffer.nbytes,), np.uint8) for x in (theirs, ours)]
    np.testing.assert_array_equal(*held)
