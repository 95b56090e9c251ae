"""How the commands load a model, and its draft model."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

from linattn.cli.options import Bytes
from linattn.cli.terminal import say

if TYPE_CHECKING:
    from linattn.engine.model import Model

_Command = TypeVar("_Command", bound=Callable[..., None])
_OPTIONS = [
    click.option("--backend", default="auto", metavar="SPEC", help="A device, such as vulkan or opencl:1."),
    click.option(
        "--dtype", type=click.Choice(["float32", "float16", "bfloat16"]), help="Of activations and the cache."
    ),
    click.option(
        "--quantize", type=click.Choice(["q8_0", "q4_0"]), help="Quantise the weights while loading."
    ),
    click.option(
        "--device-memory", type=Bytes(), help="The most for weights on the device. Default: what is free."
    ),
    click.option(
        "--draft",
        default="auto",
        metavar="SOURCE",
        help="Guesses tokens: auto, mtp, lookup, none or a smaller model.",
    ),
]


def loading_options(command: _Command) -> _Command:
    """Gives a command the options that `load_with_draft` takes."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def _load(console: Console, source: str, backend: Any, **options: Any) -> Model:
    """The hub shows its own progress while it downloads, so this bar starts with the first weights."""
    from linattn.engine.loading import load

    columns = (TextColumn("Loading"), BarColumn(), DownloadColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    start = time.perf_counter()
    task = bar.add_task("")

    def advance(done: int, total: int) -> None:
        bar.start()
        bar.update(task, completed=done, total=total)

    try:
        with warnings.catch_warnings(record=True) as notices:
            model = load(source, backend, progress=advance, **options)
    finally:
        if bar.live.is_started:
            bar.stop()
    for notice in notices:
        if not str(notice.message).endswith(model.placement):
            say(notice.message)
    say(f"Loaded in {time.perf_counter() - start:.1f} s with {model.device.spec}: {model.placement}")
    return model


def load_with_draft(
    console: Console, source: str, options: dict[str, Any]
) -> tuple[Model, str | Model | None]:
    """The model, and `Engine`'s argument `draft`. It takes its own options out of `options`."""
    backend, device_memory, draft = (options.pop(name) for name in ("backend", "device_memory", "draft"))
    precision = {name: options.pop(name) for name in ("dtype", "quantize")}
    model = _load(console, source, backend, device_memory=device_memory, **precision)
    if draft == "none":
        return model, None
    if draft in ("auto", "mtp", "lookup"):
        return model, draft
    return model, _load(console, draft, model.device, **precision)
