"""From a source to a `Model`. Everything is checked before any memory is taken."""

from __future__ import annotations

import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from linattn import dtypes
from linattn.blocks import Transformer
from linattn.engine.defaults import Defaults
from linattn.engine.model import Model
from linattn.engine.options import BYTE_COUNT, checked_defaults
from linattn.errors import InputError, OutOfMemoryError
from linattn.families import family
from linattn.models.decoder import Decoder
from linattn.models.files.checkpoint import ModelFiles
from linattn.models.files.gguf_model import with_predictor_file
from linattn.models.files.identity import identity_of
from linattn.models.files.sources import open_source
from linattn.models.forward import Precision
from linattn.models.network import Network
from linattn.models.placement import Placement, working_bytes
from linattn.models.prompts import PromptEncoder
from linattn.models.weights import Weights
from linattn.operators.base import Param
from linattn.runtime.device import Device
from linattn.runtime.free_memory import device_free, host_free, is_discrete, reported_free
from linattn.runtime.selection import Backend, found, model_device

Progress = Callable[[int, int], None]

_DTYPE = Param(tuple(map(str, dtypes.FLOATS)), None, "")
_QUANTIZE = Param(("q8_0", "q4_0"), None, "")
_LONG_LAYER_BYTES = 2**27
_IN_LAYER = re.compile(r"(?:blk|(?:model\.|language_model\.|backbone\.)*layers)\.(\d{1,9})\.(?!.*inv_freq)")
# Towers for images and sound, predictors of further tokens, heads for other tasks, and derived values.
_OF_ANOTHER_PART = re.compile(
    r"^(?:v|a|mm|mtp|score|classifier|v_head|value_head)\.|\.mtp\.|vis(?:ual|ion)|audio|multi_modal|inv_freq"
)


def _refuse_unused(checkpoint: ModelFiles, used: set[str], layers: int) -> None:
    """A model with a tensor that nothing reads would be run wrongly. Whole layers may be left out."""
    for name in sorted(checkpoint.tensors.keys() - used):
        matched = _IN_LAYER.match(name)
        if int(matched[1]) < layers if matched else not _OF_ANOTHER_PART.search(name):
            raise InputError(
                f"{checkpoint.tensors[name].path} has the tensor {name}, for which its config has no use"
            )


def _notices(checkpoint: ModelFiles, weights: Weights) -> Iterator[str]:
    for stored, format in weights.converted.items():
        yield (
            f"{checkpoint.path} has weights in {stored.upper()}, which no kernel reads: "
            f"they become {format.upper()}, which is exact but larger, unless quantize is given"
        )
    unused = {
        matched[1] for name in checkpoint.tensors.keys() - weights.used if (matched := _IN_LAYER.match(name))
    }
    if unused and not checkpoint.is_gguf:  # there, blocks for multi-token prediction follow the layers
        yield f"{checkpoint.path} has weights for {len(unused)} more layers than its config: they are not run"


def _predictor_source(checkpoint: ModelFiles) -> ModelFiles | None:
    if checkpoint.own_name("mtp.fc.weight") in checkpoint.tensors:
        return checkpoint
    return next(
        filter(None, (with_predictor_file(checkpoint, x) for x in checkpoint.predictor_files())), None
    )


def _add_predictor(checkpoint: ModelFiles, built: Transformer, quantize: str | None) -> list[str]:
    """Returns notices. The layer changes no answer, so it is no part of a model's identity, and may fail."""
    build = family(checkpoint.config).build_predictor
    try:
        source = build and _predictor_source(checkpoint)
        if build and source:
            build(Weights(source, quantize)).attach(built)
    except InputError as error:
        return [f"{checkpoint.path} runs without its layer for multi-token prediction: {error}"]
    return []


def _size(nbytes: int) -> str:
    return f"{nbytes} bytes ({nbytes / 2**30:.1f} GiB)"


class LoadPlan(NamedTuple):
    """A model whose files have been checked, and whose weights are still in them."""

    checkpoint: ModelFiles
    weights: Weights
    network: Network
    prompts: PromptEncoder
    defaults: Defaults
    notices: list[str]

    @property
    def is_launch_bound(self) -> bool:
        """Whether OpenCL would take longer to launch a layer than to run it."""
        return self.network.has_experts or self.network.nbytes < _LONG_LAYER_BYTES * self.network.layers

    def prefers_vulkan(self, device_memory: int | None) -> bool:
        """It also does if some weights have to stay in the host's memory, which OpenCL cannot read."""
        network = self.network
        if self.is_launch_bound:
            return True
        if device_memory is not None:
            return device_memory < network.nbytes
        sizes = [size for size in map(reported_free, found("vulkan")) if size is not None]
        return bool(sizes) and max(sizes) < network.nbytes + working_bytes(network, is_roomy=False)


def planned(source: Any, dtype: Any, quantize: str | None) -> LoadPlan:
    _DTYPE.check("dtype", dtype)
    _QUANTIZE.check("quantize", quantize)
    checkpoint = open_source(source, screen=family)
    weights = Weights(checkpoint, quantize)
    built = family(checkpoint.config).build(weights)
    if not isinstance(built, Transformer):
        raise InputError(f"the family's build returned a {type(built).__name__}; expected a Transformer")
    network = built.network
    _refuse_unused(checkpoint, weights.used, network.layers)
    defaults = Defaults(checkpoint)
    prompts = PromptEncoder(
        checkpoint.tokenizer, checkpoint.chat, network.vocabulary, network.context, lambda: defaults.ends
    )
    checked_defaults(defaults, prompts)
    notices = [*_notices(checkpoint, weights), *_add_predictor(checkpoint, built, quantize)]
    return LoadPlan(checkpoint, weights, network, prompts, defaults, notices)


def _default_budget(network: Network, device: Device) -> int:
    """The bytes of weights that go to a device. A predictor goes if the rest then fits."""
    free = device_free(device)
    room = free - min(working_bytes(network, is_roomy=False), free // 4)
    if network.nbytes > room >= network.bytes_without_predictor:
        network.drop_predictor()
    if network.nbytes <= room or not (is_discrete(device.info) and device.runtime.driver.reads_across_bus):
        return network.nbytes
    return free - min(working_bytes(network, is_roomy=network.has_experts), free // 4)


def _shortage(placement: Placement, device: Device) -> str | None:
    """What the device and its host have, if that is too little."""
    needed, on_host, name = placement.device_bytes, placement.host_bytes, device.name
    if not is_discrete(device.info):
        return (
            f"{name} has {_size(total)}" if 0 < (total := device.total_bytes()) < needed + on_host else None
        )
    free = device_free(device)
    if not device.runtime.driver.reads_across_bus and (on_host or needed > free):
        return (
            f"{name} has {_size(free)} free. With {device.backend} it cannot read the host's memory, "
            "as it can with vulkan"
        )
    if on_host and on_host > host_free(device):
        return f"{name} has room for {_size(needed)} of them, and the host for {_size(host_free(device))}"
    return None


def _place(plan: LoadPlan, device: Device, device_memory: int | None, progress: Progress) -> str:
    """Returns what went where."""
    network = plan.network
    if device_memory is not None and device_memory > device_free(device):
        device_memory = None
    budget = _default_budget(network, device) if device_memory is None else device_memory
    placement = Placement(network, device, budget)
    needs = f"{plan.checkpoint.path} needs {_size(network.nbytes)} for its weights"
    advice = "Use a smaller file, or quantize='q4_0' on an unquantised one"
    if shortage := _shortage(placement, device):
        raise OutOfMemoryError(f"{needs}, and {shortage}. {advice}")
    line, notices = str(placement), list(plan.notices)
    if placement.host_bytes and device_memory is None:
        notices.append(f"{plan.checkpoint.path} is larger than the device: {line}")
    for notice in notices:
        warnings.warn(notice, stacklevel=4)
    try:
        placement.carry_out(progress)
    except OutOfMemoryError as error:
        raise OutOfMemoryError(f"{needs}, and less was free. {advice}. {error}") from None
    logging.getLogger("linattn").info("%s: %s", plan.checkpoint.path, line)
    return line


def load(
    source: Any,
    backend: Backend,
    dtype: Any = None,
    quantize: str | None = None,
    device_memory: int | None = None,
    progress: Progress = lambda done, total: None,
) -> Model:
    """`progress` is told the bytes on the device so far, and in all."""
    dtype = str(np.dtype(dtype)) if isinstance(dtype, type | np.dtype) else dtype
    device_memory = BYTE_COUNT.check("device_memory", device_memory)
    plan = planned(source, dtype, quantize)
    checkpoint, weights, network, prompts, defaults, _ = plan
    target = model_device(backend, plan.prefers_vulkan(device_memory))
    placement = _place(plan, target, device_memory, progress)
    decoder = Decoder(network, target, Precision.of(dtype, target))
    identity = identity_of(checkpoint, weights.used, weights.quantized_to)
    own_graph = None if family(checkpoint.config).is_built_in else network.digest
    return Model(
        os.fsdecode(source),
        decoder,
        prompts,
        defaults,
        identity,
        weights.fingerprint.hexdigest()[:12],
        own_graph,
        placement,
    )
