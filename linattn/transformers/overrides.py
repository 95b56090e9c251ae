"""Takes the place of a method on one module of a model, in a way that copies, pickles and can be undone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from linattn.transformers.decoder import DecoderForward


class Override:
    """A call runs `function(self, ...)`, which finds the replaced method in `self.original`.

    It serves one decoder inside `owner`, and steps aside if that has been unpatched by itself.
    """

    def __init__(self, owner: Any, name: str, function: Callable[..., Any], decoder: Any) -> None:
        self.owner, self.name, self.function, self.decoder = owner, name, function, decoder
        self.previous = vars(owner).get(name)  # what another library has put there

    @property
    def original(self) -> Callable[..., Any]:
        return self.previous or getattr(type(self.owner), self.name).__get__(self.owner)

    # `generate` reads signatures to learn which arguments a model takes, and `inspect` follows this name.
    __wrapped__ = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.decoder.forward, DecoderForward):
            return self.function(self, *args, **kwargs)
        return self.original(*args, **kwargs)


def override(owner: nn.Module, name: str, function: Callable[..., Any], decoder: nn.Module) -> None:
    if not isinstance(vars(owner).get(name), Override):
        setattr(owner, name, Override(owner, name, function, decoder))


def remove_overrides(owner: nn.Module) -> None:
    for name, method in list(vars(owner).items()):
        if isinstance(method, Override):
            delattr(owner, name)
            if method.previous:
                setattr(owner, name, method.previous)
