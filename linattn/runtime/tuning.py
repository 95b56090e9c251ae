"""Tuning parameters and the tables that set them for a device.

A value comes from the first of these that has it: the user's table for this device and driver,
the shipped table for this device, for its vendor, for its kind, and the parameter's default.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from linattn.atomic import replacing
from linattn.backends.base import Capabilities, DeviceInfo
from linattn.errors import InputError
from linattn.paths import user_path

# Every declared parameter, by name.
KNOBS: dict[str, Knob] = {}

_SHIPPED = Path(__file__).with_name("tables")
_FORMAT = 1


@dataclass(frozen=True)
class Knob:
    """A choice that changes speed and never results beyond rounding. Ops fit it to the device's limits.

    `workloads` names the benchmark workloads whose time it affects; `needs`, the device features
    without which it has no effect.
    """

    name: str
    default: int
    candidates: tuple[int, ...]
    workloads: tuple[str, ...]
    needs: str = ""

    def __post_init__(self) -> None:
        KNOBS[self.name] = self


def user_table(info: DeviceInfo) -> Path:
    """The file that `linattn-bench --tune` writes for this device and driver."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("LINATTN_CACHE_DIR") or f"{caches}/linattn"
    name = re.sub(r"[^a-z0-9.]+", "-", f"{info.backend} {info.name} {info.driver}".lower()).strip("-")
    return user_path("the folder for tuning tables", folder, "a folder") / f"{name[:200]}.json"


def _user_values(path: Path) -> dict[str, int]:
    try:
        table = json.loads(path.read_text())
        if table["format"] != _FORMAT:
            raise ValueError(f"its format is {table['format']}, not {_FORMAT}")
        return {
            name: value
            for name, value in table["values"].items()
            if name in KNOBS and type(value) is int and value in KNOBS[name].candidates
        }
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        warnings.warn(f"the tuning table {path} is ignored: {error!r}", stacklevel=2)
        return {}


def load(info: DeviceInfo, caps: Capabilities) -> dict[str, int]:
    """The values that differ from the defaults on this device."""
    facts = {"backend": info.backend, "kind": info.kind, "vendor": caps.vendor, "name": info.name}
    facts["subgroup"] = f"{caps.subgroup_size} lanes"
    tables = [table for path in sorted(_SHIPPED.glob("*.json")) for table in json.loads(path.read_text())]
    matching = [t for t in tables if all(part in facts[fact] for fact, part in t["match"].items())]
    values: dict[str, int] = {}
    for table in sorted(
        matching, key=lambda t: [fact in t["match"] for fact in ("name", "vendor", "subgroup", "backend")]
    ):
        values |= table["values"]
    with contextlib.suppress(InputError):  # a user with no home folder has no table
        values |= _user_values(user_table(info))
    return values


def store(info: DeviceInfo, values: Mapping[str, int]) -> Path:
    """Adds values to the user's table for a device."""
    path = user_table(info)
    path.parent.mkdir(parents=True, exist_ok=True)
    merged = _user_values(path) | dict(values)
    table = {"format": _FORMAT, "device": info.name, "driver": info.driver, "values": merged}
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(table, indent=2, sort_keys=True))
    return path


class WatchedKnobs(dict[str, int]):
    """A device's tuning values, which note those that are asked for."""

    def __init__(self, values: Mapping[str, int]) -> None:
        super().__init__(values)
        self.consulted: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        self.consulted.add(name)
        return super().get(name, default)
