"""The rows that pad a pass hold ordinary numbers, whatever was in the device's memory before."""

import numpy as np
import pytest
from model_files import build, ids, logits, save

import linattn
from linattn.models.decoder import PassInput
from linattn.runtime.buffers import Pool

pytestmark = pytest.mark.quick


@pytest.fixture
def dirty_memory(monkeypatch):
    take = Pool.take

    def take_dirty(pool, nbytes, *options, **named):
        buffer = take(pool, nbytes, *options, **named)
        pool.driver.write(buffer.memory.handle, 0, np.full(nbytes, 0xFF, np.uint8))
        return buffer

    monkeypatch.setattr(Pool, "take", take_dirty)


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "falcon_h1"])
def test_padding_rows_are_finite(family, tmp_path, dirty_memory):
    built = build(family)
    decoder = (model := linattn.load_model(save(built, tmp_path), "numpy", dtype="float32")).decoder
    table = decoder.table(model.new_layers("padded", has_predictor=False))
    output = decoder.forward(table, [PassInput(0, ids(9), 9)], keeps_hidden=True)
    hidden = output.hidden.numpy()
    assert len(hidden) > 9
    assert np.isfinite(hidden).all()
    np.testing.assert_allclose(output.logits.numpy()[:9], logits(built, ids(9)), atol=1e-3)
