"""Chooses the kernels for a delta rule, by mode, capability and measured crossover."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from linattn.operators.delta import chunked, cpu, staged, tokens
from linattn.operators.delta.rule import Rule
from linattn.operators.slabs import Method, TokenSpan
from linattn.runtime.device import Device
from linattn.runtime.tuning import Knob

MODES = ("auto", "recurrent", "chunked", "staged")

_NEVER = 2**30


def _crossover(name: str, default: int, kind: str, needs: str = "") -> Knob:
    """The length of the longest sequence from which `mode="auto"` takes a chunked kernel."""
    workloads = (*(f"delta-tokens-{tokens}-{kind}" for tokens in (8, 32, 128)), f"delta-prefill-{kind}")
    return Knob(f"delta.{name}", default, (2, 4, 16, 32, 64, 256, _NEVER), workloads, needs)


CPU_FROM = _crossover("cpu_chunks_from", 4, "f32", needs="cpu")
CHUNKS_FROM = _crossover("chunks_from", _NEVER, "f32")
MATRIX_FROM = _crossover("matrix_from", 32, "f16", needs="matrix")


class Methods:
    """The ways to compute one rule on one device. Each is made once, so that buckets can name it."""

    def __init__(self, device: Device, rule: Rule, mode: str) -> None:
        self._device, self._rule, self._mode = device, rule, mode
        self._made: dict[Hashable, Method | None] = {}

    def _get(self, make: Callable[..., Method | None], *options: Hashable) -> Any:
        if (make, options) not in self._made:
            self._made[make, options] = make(self._device, self._rule, *options)
        return self._made[make, options]

    def for_steps(self, side: int = -1) -> Method | None:
        """For sequences of one token, if the mode and the device have a kernel for them."""
        if self._mode not in ("auto", "recurrent") or self._device.caps.language == "host":
            return None
        if "cpu" in self._device.caps.features:
            return self._get(cpu.on_cpu, cpu.TOKENS)
        return self._get(tokens.stepping, side)

    def for_verifying(self) -> Method | None:
        """For tentative tokens, if the device has one kernel for all that those need."""
        is_gpu_like = self._device.caps.language != "host" and "cpu" not in self._device.caps.features
        return self._get(tokens.verifying) if is_gpu_like and self._rule.convolves else None

    def for_parts(self, parts: Sequence[TokenSpan], journals: bool) -> Method:
        device, mode = self._device, self._mode
        counts = [part.end - part.start for part in parts]
        longest, on_host = max(counts), device.caps.language == "host"

        def chunks_pay(crossover: Knob) -> bool:
            return mode == "chunked" or (mode != "recurrent" and longest >= device.knob(crossover))

        if not journals and (mode == "staged" or (on_host and mode == "chunked")):
            return self._get(staged.staging)
        if "cpu" in device.caps.features:
            return self._get(cpu.on_cpu, cpu.CHUNKS if chunks_pay(CPU_FROM) else cpu.TOKENS)
        if "matrix" in device.caps.features and chunks_pay(MATRIX_FROM):
            spread = chunked.spread(device, self._rule, sum(counts) / max(1, longest))
            if method := self._get(_matrix_chunks, spread):
                return method
        if chunks_pay(CHUNKS_FROM) and not on_host:
            return self._get(_portable_chunks)
        return self._get(tokens.recurring, journals)


def _matrix_chunks(device: Device, rule: Rule, spread: int) -> Method | None:
    variant = chunked.on_matrix_units(device, rule, spread)
    return variant and chunked.chunking(device, rule, variant)


def _portable_chunks(device: Device, rule: Rule) -> Method:
    return chunked.chunking(device, rule, chunked.portable(device, rule))
