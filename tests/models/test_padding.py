"""The rows that pad a pass hold ordinary numbers, whatever was in the device's memory before."""

from contextlib import closing

import numpy as np
import pytest
from model_files import build, ids, logits, save

import linattn
from linattn.check.guards import GuardedRuntime
from linattn.models.decoder import PassInput
from linattn.models.forward import Precision
from linattn.models.tracer import Tracer, empty_array

pytestmark = pytest.mark.quick


@pytest.fixture
def poisoned():
    with closing(GuardedRuntime(linattn.device("numpy"))) as runtime:
        yield runtime.device


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "falcon_h1"])
def test_padding_rows_are_finite(family, tmp_path, poisoned):
    built = build(family)
    model = linattn.load_model(save(built, tmp_path), poisoned, dtype="float32")
    decoder = model.decoder
    table = decoder.table(model.new_layers("padded", has_predictor=False))
    output = decoder.forward(table, [PassInput(0, ids(9), 9)], keeps_hidden=True)
    hidden = output.hidden.numpy()
    assert len(hidden) > 9
    assert np.isfinite(hidden).all()
    np.testing.assert_allclose(output.logits.numpy()[:9], logits(built, ids(9)), atol=1e-3)


@pytest.mark.parametrize("is_first_still_needed", [False, True])
def test_mixers_share_memory_only_in_turn(is_first_still_needed):
    device = linattn.device("numpy")
    x = empty_array(device, (1, 16, 1, 8), np.dtype(np.float32))
    shared = empty_array(device, (1024,)).buffer
    tracer = Tracer(device, Precision.of("float32", device))
    tracer.mixer_memory = lambda output: shared
    first = tracer.run("attention", {"q": x, "k": x, "v": x}, state=0)["out"]
    tracer.run("silu", {"x": first})
    tracer.run("attention", {"q": x, "k": x, "v": x}, state=1)
    if is_first_still_needed:
        tracer.run("silu", {"x": first})
    places = [each.operands[-1] for each in tracer.capture().calls if each.layer is not None]
    assert [place is shared for place in places] == [True, not is_first_still_needed]
