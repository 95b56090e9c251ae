"""The launches of real models on a device, planned without weights and without running."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import linattn
from linattn import dtypes
from linattn.api.arrays import Array
from linattn.api.origin import Identity
from linattn.bench.model import ModelBench, work_of
from linattn.bench.workloads import DeltaLayer, DeltaTraining, Workload
from linattn.check.variants import Planner
from linattn.engine.model import Model
from linattn.families import family
from linattn.models.decoder import Decoder, PassInput
from linattn.models.files.checkpoint import ModelFiles, Settings
from linattn.models.forward import Precision
from linattn.models.weights import Rows, Weights
from linattn.runtime.device import Device
from linattn.runtime.graph import Launch

_NONE: Any = None
_WORKS = ("decode", "context-4096", "prompt-2", "prompt-5", "prompt-8", "prompt-40", "prompt-512", "batch-32")


def _qwen(width: int, inner: int, heads: int, kv_heads: int, value_heads: int) -> dict[str, Any]:
    config = {"model_type": "qwen3_5", "hidden_size": width, "intermediate_size": inner, "vocab_size": 248320}
    config |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "linear_num_key_heads": 16}
    config |= {
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }
    return config | {"layer_types": ["linear_attention", "full_attention"]}


_EXPERTS = {"model_type": "qwen3_5_moe", "num_experts": 256, "num_experts_per_tok": 8}
_EXPERTS |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_LFM2 = {"model_type": "lfm2", "hidden_size": 2048, "intermediate_size": 12288, "vocab_size": 65536}
_LFM2 |= {"num_attention_heads": 32, "num_key_value_heads": 8, "layer_types": ["conv", "full_attention"]}
_GRANITE = {"model_type": "granitemoehybrid", "hidden_size": 2048, "shared_intermediate_size": 8192}
_GRANITE |= {
    "vocab_size": 100352,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_local_experts": 0,
}
_GRANITE |= {"mamba_n_heads": 64, "mamba_d_state": 128, "attention_multiplier": 1 / 64}
_GRANITE |= {"layer_types": ["mamba", "attention"]}

# One layer of each kind. Each model has a format for most matrices, and one for the head and the MLP's last.
MODELS: dict[str, tuple[dict[str, Any], str, str]] = {
    "qwen3.5-0.8b-f16": (_qwen(1024, 3584, 8, 2, 16), "f16", "f16"),
    "qwen3.5-9b-q4_k_m": (_qwen(4096, 12288, 16, 4, 32), "q4_k", "q6_k"),
    "qwen3.5-35b-a3b-q4_k_m": (_qwen(2048, 512, 16, 2, 32) | _EXPERTS, "q4_k", "q6_k"),
    "lfm2-1.2b-q8_0": (_LFM2, "q8_0", "q8_0"),
    "granite-4.0-h-micro-q4_k_m": (_GRANITE, "q4_k", "q6_k"),
}
# What no model launches by default.
_KDA = DeltaLayer(dtypes.FLOAT16, 512, k_heads=32, row_gates=True)
_TRAINING = DeltaTraining(dtypes.BFLOAT16, 512)
LAYERS: dict[str, list[Workload]] = {
    "kda": [_KDA, replace(_KDA, tokens=1)],
    "training": [_TRAINING, replace(_TRAINING, k_heads=32), replace(_TRAINING, row_gates=True)],
    "history": [replace(layer, history=512) for layer in (_KDA, DeltaLayer(dtypes.FLOAT16, 512))],
}
_DTYPES = {"qwen3.5-0.8b-f16": "float16"}  # the others have the default


class _Imagined(Weights):
    """Has every tensor that is asked for, and holds none."""

    def __init__(self, name: str) -> None:
        config, *self._formats = MODELS[name]
        sizes = {"num_hidden_layers": len(config["layer_types"]), "max_position_embeddings": 2**17}
        settings = Settings(Path(name), config | sizes)
        super().__init__(ModelFiles(settings.path, settings, {}, settings, _NONE, _NONE, {}, str, True))

    def values(self, name: str, *shape: int) -> np.ndarray:
        return np.ones(shape, np.float32)

    def rows(self, name: str, *shape: int, may_quantize: bool = True) -> Rows:
        format = (
            self._formats["down" in name or "." not in name.removesuffix(".weight")]
            if may_quantize
            else "f32"
        )
        return Rows(format, format, shape[-1], (), np.arange(np.prod(shape[:-1])))


def _unwritten(device: Device, weight: Rows | np.ndarray) -> Array:
    if not isinstance(weight, Rows):
        return linattn.asarray(weight.astype(np.float32), device)
    buffer = device.runtime.pool.take(weight.nbytes, exact=True)
    return Array(device, buffer, (weight.size, weight.depth), dtypes.FLOAT32, None, weight.format)


def _convolve_backward(device: Device) -> None:
    """Qwen3.5-9B's convolution, whose backward pass has no workload."""
    x, taps = np.zeros((1, 512, 8192), dtypes.BFLOAT16), np.zeros((8192, 4), dtypes.BFLOAT16)
    linattn.run("conv_silu_backward", {"x": x, "conv_weight": taps, "d_out": x}, device)


def launches(name: str, device: Device) -> Iterator[Launch]:
    """Those of decodes, batches, prompts and drafts."""
    planner = Planner(device)
    if name in LAYERS:
        for layer in LAYERS[name]:
            layer.run(layer.inputs(), planner, layer.new_state())
        if name == "training":
            _convolve_backward(planner)
        return iter(planner.runtime.launches)
    weights = _Imagined(name)
    network = family(weights.config).build(weights).network
    network.take_weights({use: _unwritten(planner, use.weight) for use in network.uses()})
    decoder = Decoder(network, planner, Precision.of(_DTYPES.get(name), planner))
    model = Model(name, decoder, _NONE, _NONE, Identity(dict), "", None)
    bench = ModelBench(model)
    for work in _WORKS:
        bench.rehearse(work_of(work, "gpu"))
    table = decoder.table(model.new_layers("verified", has_predictor=False))
    decoder.feed(table, [0])
    decoder.forward(table, [PassInput(0, [0] * 4, logit_rows=4)], verifies=True)
    return iter(planner.runtime.launches)
