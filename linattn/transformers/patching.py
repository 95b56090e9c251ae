"""`patch` and `unpatch`. They change attributes of one model's modules, and no class or config."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import nn
from transformers import AttentionInterface, PreTrainedModel

from linattn.errors import InputError
from linattn.runtime.selection import Backend, device
from linattn.transformers import families, generation, mixers, multimodal
from linattn.transformers.decoder import DecoderForward
from linattn.transformers.overrides import remove_overrides

Model = TypeVar("Model", bound=nn.Module)

_IMPLEMENTATION = "linattn"
AttentionInterface.register(_IMPLEMENTATION, mixers.attention)

# By the name that a decoder layer gives its mixer. Attention keeps its own forward.
_FORWARDS: dict[str, Callable[..., Any] | None] = {
    "self_attn": None,
    "linear_attn": mixers.gated_delta_net,
    "conv": mixers.short_conv,
}


class _AttentionConfig:
    """A view of a config that names linattn's attention. Other models may share the config itself."""

    _attn_implementation = _IMPLEMENTATION

    def __init__(self, original: Any) -> None:
        self.original = original

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copying and pickling must treat the view as an object of its own
            raise AttributeError(name)
        return getattr(self.original, name)


def _decoders(model: Any) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}; expected a transformers model")
    return [module for module in model.modules() if families.is_decoder(module)]


def _mixers(decoder: Any) -> list[tuple[Any, Callable[..., Any] | None]]:
    """Each layer's mixer, and the forward that replaces its own."""
    found = []
    for index, layer in enumerate(decoder.layers):
        own = [(getattr(layer, name), forward) for name, forward in _FORWARDS.items() if hasattr(layer, name)]
        for module in (layer, *(mixer for mixer, _ in own)):
            if type(module).__module__ != type(decoder).__module__:
                raise InputError(
                    f"model has a {type(module).__name__} in layer {index}; "
                    f"expected the layers of {type(decoder).__name__}"
                )
        found += own
    return found


def _check(decoder: Any) -> None:
    for name, weight in decoder.named_parameters():
        if weight.device.type != "cpu":
            raise InputError(f"model has {name} on {weight.device}; expected every weight on the CPU")
    replaced = [decoder]
    for index, (mixer, forward) in enumerate(_mixers(decoder)):
        if mixer.layer_idx != index:
            raise InputError(f"model has layer_idx={mixer.layer_idx} in layer {index}; expected {index}")
        if forward is mixers.gated_delta_net and mixer.activation not in ("silu", "swish"):
            raise InputError(f"model has hidden_act={mixer.activation!r}; linear_attention has only 'silu'")
        if forward:
            replaced.append(mixer)
    for module in replaced:
        if "forward" in vars(module):
            raise InputError(f"model has a {type(module).__name__} whose forward another library replaced")


def patch(model: Model, backend: Backend = "auto") -> Model:
    """Moves a model's gated-delta, short-convolution and attention layers to a device, and returns it.

    model: a transformers model on the CPU, in float32, float16 or bfloat16, that is built on a supported
        decoder. Pass the object that you call, not a part of it. It is changed in place; its weights, its
        config and other models are not.
    backend: "auto", "opencl", "vulkan", "numpy", one device such as "vulkan:1", or a `Device`. Patching
        again changes the device.

    Projections, norms and MLPs stay in PyTorch. The model is called as before, and its cache is a
    `DeviceCache`. A pass that needs gradients has no cache, and only its gated-delta layers use the device.
    A call that asks for what linattn does not compute, such as attention weights, raises `InputError`.

    Raises `InputError` for a model that is not supported, with a list of those that are, and
    `BackendError` if the device is absent. The model is then unchanged.
    """
    decoders = _decoders(model)
    if not decoders:
        raise InputError(
            f"model is a {type(model).__name__}, which linattn does not support; "
            f"expected a model built on one of {', '.join(families.DECODERS.values())}"
        )
    target = device(backend)
    fresh = [decoder for decoder in decoders if not isinstance(decoder.forward, DecoderForward)]
    for module in model.modules():
        multimodal.check(module)
    for decoder in fresh:
        _check(decoder)
    for decoder in fresh:
        for mixer, forward in _mixers(decoder):
            if forward:
                mixer.forward = partial(forward, mixer)
            else:
                mixer.config = _AttentionConfig(mixer.config)
    for name, decoder in model.named_modules():
        if families.is_decoder(decoder):
            path = name.split(".") if name else []
            holders = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
            whole = next((holder for holder in holders if isinstance(holder, PreTrainedModel)), decoder)
            decoder.forward = DecoderForward(decoder, target, whole)
            for holder in holders or generation.cache_droppers(decoder):
                generation.take_over(holder, decoder)
                multimodal.take_over(holder, decoder)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, and returns the model. One that is not patched is left as it is.

    The model can no longer use the `DeviceCache`s that it filled. Raises `InputError` if it is no module.
    """
    for decoder in _decoders(model):
        if isinstance(decoder.forward, DecoderForward):
            del decoder.forward
            for module in decoder.modules():
                if isinstance(getattr(module, "config", None), _AttentionConfig):
                    module.config = module.config.original
                elif getattr(module.forward, "func", None) in (mixers.gated_delta_net, mixers.short_conv):
                    del module.forward
    for module in model.modules():
        remove_overrides(module)
    return model
