"""The ops that have a backward pass, as functions that PyTorch differentiates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from linattn.api.arrays import to_tensor
from linattn.api.run import run
from linattn.operators.base import OPS


class _Call(NamedTuple):
    op: str
    names: list[str]  # of the tensors
    offsets: Sequence[int] | None
    params: Mapping[str, Any]

    def run(self, op: str, tensors: Mapping[str, torch.Tensor | None]) -> dict[str, torch.Tensor]:
        inputs = {name: x.detach() for name, x in tensors.items() if x is not None}
        results = run(op, {**inputs, "cu_seqlens": self.offsets}, **self.params)
        return {name: to_tensor(x) for name, x in results.items()}


class _Function(torch.autograd.Function):
    """It keeps only the inputs for the backward pass."""

    @staticmethod
    def forward(context: Any, call: _Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = call.run(call.op, dict(zip(call.names, tensors, strict=True)))
        context.call, context.out_shape = call, results["out"].shape
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)
        return tuple(results[name] for name in OPS[call.op].outputs)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call = context.call
        given = dict(zip(call.names, context.saved_tensors, strict=True))
        given |= {f"d_{name}": x for name, x in zip(OPS[call.op].outputs, gradients, strict=True)}
        if given["d_out"] is None:
            given["d_out"] = torch.zeros(context.out_shape, dtype=torch.float32, device="cpu")
        results = call.run(f"{call.op}_backward", given)
        return None, *(results[f"d_{name}"] for name in call.names)


def differentiable(
    op: str, tensors: Mapping[str, torch.Tensor | None], offsets: Any, **params: Any
) -> tuple[torch.Tensor, ...]:
    """The op's outputs in their order, for tensors on the CPU. `params` are those of `run`."""
    present = {name: x for name, x in tensors.items() if x is not None}
    return _Function.apply(_Call(op, list(present), offsets, params), *present.values())
