"""The options of generation, and their defaults from a model's generation config."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from linattn.errors import InputError
from linattn.models.files.checkpoint import Settings
from linattn.operators.base import Param
from linattn.operators.sample.op import PARAMS
from linattn.operators.sample.reference import SETTINGS, settings_of

_PARAMS = PARAMS | {"max_tokens": Param(range(2**63), None, ""), "ignore_eos": Param(bool, False, "")}


class Defaults(NamedTuple):
    """What a model's generation config says."""

    values: dict[str, Any]
    samples: bool
    ends: frozenset[int]

    @classmethod
    def read(cls, config: Settings) -> Defaults:
        given = {name: config.values.get(name) for name in SETTINGS} | {
            "max_tokens": config.values.get("max_new_tokens")
        }
        given["top_k"] = None if given["top_k"] == -1 else given["top_k"]
        try:
            values = {
                name: _PARAMS[name].check(name, value) for name, value in given.items() if value is not None
            }
        except InputError as error:
            config.refuse(str(error))
        return cls(values, config.flag("do_sample"), frozenset(config.items("eos_token_id", int, [])))


class Options(NamedTuple):
    settings: np.ndarray  # of the op `sample`
    seed: int
    max_tokens: int | None
    stops: tuple[str, ...]
    ends: frozenset[int]

    @classmethod
    def of(cls, given: Mapping[str, Any], stop: Any, defaults: Defaults) -> Options:
        """`given` has None for what the caller leaves to the model."""
        own = {name: _PARAMS[name].check(name, value) for name, value in given.items() if value is not None}
        values = {name: param.default for name, param in _PARAMS.items()} | defaults.values
        if not defaults.samples and not own.keys() & {"top_k", "top_p", "min_p"}:
            values["temperature"] = 0
        values |= {"seed": secrets.randbits(64)} | own
        stops = () if stop is None else (stop,) if isinstance(stop, str) else stop
        if not isinstance(stops, list | tuple | set | frozenset) or not all(
            isinstance(x, str) and x for x in stops
        ):
            raise InputError(f"stop is {stop!r}; expected a string or a list of strings, none of them empty")
        ends = frozenset() if values["ignore_eos"] else defaults.ends
        return cls(settings_of(values), values["seed"], values["max_tokens"], tuple(stops), ends)

    @property
    def is_penalised(self) -> bool:
        return bool(self.settings[4] != 0 or self.settings[5] != 1)
