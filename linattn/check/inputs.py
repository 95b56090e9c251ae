"""A case made from a user's file. Nothing in the file is ever unpickled."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from linattn.api.arrays import to_host
from linattn.check.case import Arrays, Case
from linattn.check.variants import launches
from linattn.errors import InputError
from linattn.operators.base import OPS
from linattn.runtime.selection import device


def _read(path: Path) -> Arrays:
    if path.suffix not in (".npz", ".safetensors"):
        raise InputError(f"--inputs is {path}; expected a .npz or .safetensors file")
    try:
        if path.suffix == ".npz":
            with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as archive:
                return {name: np.asarray(archive[name]) for name in archive.files}
        with safetensors.safe_open(path, framework="np") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (
        OSError,
        EOFError,
        ValueError,
        TypeError,
        AttributeError,
        MemoryError,
        zlib.error,
        zipfile.BadZipFile,
        safetensors.SafetensorError,
    ) as error:
        raise InputError(f"{path} cannot be read: {error}") from error


def _ops_taking(names: set[str]) -> list[str]:
    return [
        op.name
        for op in OPS.values()
        if {name for name, given in op.inputs.items() if not given.optional} <= names <= op.inputs.keys()
    ]


def cases_from(path: Path, ops: Sequence[str], params: Mapping[str, Any]) -> list[Case]:
    """The file's arrays as the inputs of each op, and its scalars, then `params`, as the parameters.

    With no `ops`, they go to every op whose inputs have those names and shapes.
    """
    contents = _read(path)
    arrays = {name: to_host(name, x, saturate=name == "mask") for name, x in contents.items() if x.ndim}
    params = {name: x.item() for name, x in contents.items() if not x.ndim} | dict(params)
    if reserved := params.keys() & {"op", "inputs", "backend", "state"}:
        raise InputError(f"{min(reserved)!r} is no parameter of an op")
    fitting, refusals = [], []
    for op in ops or _ops_taking(set(arrays)):
        case = Case(op, "inputs", lambda _: arrays, params)
        try:
            launches(case, arrays, device("numpy"))
            fitting.append(case)
        except InputError as error:
            refusals.append(f"{op}: {error}")
    if refusals and (ops or not fitting):
        raise InputError(f"{path} does not fit {'; '.join(refusals)}")
    if not fitting:
        raise InputError(f"{path} holds {', '.join(arrays) or 'no array'}; no op has inputs of those names")
    return fitting
