#!/usr/bin/env python3
"""Times a whole transformers model, patched and unpatched in turn, and checks that they agree."""

from __future__ import annotations

import copy
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import click
import torch
import transformers

import linattn
from linattn.accuracy import relative_error
from linattn.transformers import patch

_TOLERANCE = 1e-4


def qwen3_5(hidden: int | None, intermediate: int | None) -> Any:
    """Three gated-delta layers and one of attention, of the sizes in transformers' default config.

    The layers share one MLP's weights, to save memory. Those are too large to stay in a CPU's cache.
    """
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate}
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text", num_hidden_layers=4, vocab_size=1024, **{k: v for k, v in sizes.items() if v}
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    for layer in model.model.layers:
        layer.mlp = model.model.layers[0].mlp
    model.to_empty(device="cpu").init_weights()
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # long memory, so that the comparison depends on the state
            weight.data.uniform_(-7, -3)
    return model.eval()


def in_turn(contenders: list[Callable[[], torch.Tensor]], rounds: int) -> tuple[list[list[float]], float]:
    """Each one's seconds in every round after one to warm up, and their logits' greatest difference."""
    seconds: list[list[float]] = [[], []]
    error = 0.0
    for index in range(rounds + 1):
        logits = {}
        for which in (index % 2, 1 - index % 2):
            start = time.perf_counter()
            logits[which] = contenders[which]()
            seconds[which].append(time.perf_counter() - start)
        error = max(error, relative_error(logits[1], logits[0]))
    return [times[1:] for times in seconds], error


class Runner:
    """One model's passes over `ids`: the prompt, and then the tokens that follow it."""

    def __init__(self, model: Any, ids: torch.Tensor, prompt: int, steps: int) -> None:
        self._model, self._ids, self._prompt, self._steps = model, ids, prompt, steps
        self._cache: Any = None

    def prefill(self) -> torch.Tensor:
        output = self._model(self._ids[:, : self._prompt], logits_to_keep=1)
        self._cache = output.cache
        return output.logits

    def decode(self) -> torch.Tensor:
        start = int(self._cache.get_seq_length())
        for token in self._ids[:, start : start + self._steps].split(1, dim=1):
            logits = self._model(token, cache=self._cache).logits
        return logits


def _row(work: str, tokens: int, seconds: list[list[float]], error: float) -> str:
    rates = [tokens / statistics.median(times) for times in seconds]
    ratios = [theirs / ours for theirs, ours in zip(*seconds, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    speed = f"{middle:.2f} ({low:.2f} to {high:.2f})"
    return f"| {work} | {rates[0]:.1f} | {rates[1]:.1f} | {speed} | {error:.0e} |"


@click.command(help=__doc__)
@click.option("--backend", default="auto", help="The device of the patched model.")
@click.option("--model", "name", help="A model's name or folder, in place of the random Qwen3.5.")
@click.option("--hidden", type=click.IntRange(1), help="Another hidden size for the random Qwen3.5.")
@click.option("--intermediate", type=click.IntRange(1), help="Another MLP size for it.")
@click.option("--tokens", type=click.IntRange(1), default=512, help="The length of the prompt.")
@click.option("--batch", type=click.IntRange(1), default=1, help="The number of sequences.")
@click.option("--prefills", type=click.IntRange(2), default=5, help="Rounds of prefill.")
@click.option("--decodes", type=click.IntRange(2), default=30, help="Rounds of decode.")
@click.option("--steps", type=click.IntRange(1), default=4, help="Tokens in a round of decode.")
@torch.no_grad()
def main(
    backend: str,
    name: str | None,
    hidden: int | None,
    intermediate: int | None,
    tokens: int,
    batch: int,
    prefills: int,
    decodes: int,
    steps: int,
) -> None:
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    device = linattn.device(backend)
    if name:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            os.path.expanduser(name), dtype=torch.float32
        )
    else:
        model = qwen3_5(hidden, intermediate)
    twin = patch(copy.deepcopy(model, {id(weight): weight for weight in model.parameters()}), device)
    ids = torch.randint(model.config.vocab_size, (batch, tokens + steps * (decodes + 1)))
    runners = [Runner(each, ids, tokens, steps) for each in (model, twin)]
    prefill = in_turn([runner.prefill for runner in runners], prefills)
    decode = in_turn([runner.decode for runner in runners], decodes)

    click.echo(f"{name or 'Qwen3.5'}, hidden size {model.config.hidden_size}, float32, B={batch}")
    click.echo(f"{device.name}; PyTorch {torch.__version__} on {torch.get_num_threads()} threads\n")
    click.echo("| Work | Unpatched, tokens/s | Patched, tokens/s | Speed-up (quartiles) | Logit error |")
    click.echo("|---|---|---|---|---|")
    click.echo(_row(f"prefill of {tokens}", batch * tokens, *prefill))
    click.echo(_row(f"decode after {tokens}", batch * steps, *decode))
    if max(prefill[1], decode[1]) > _TOLERANCE:
        raise click.ClickException(f"the two models' logits differ by more than {_TOLERANCE}")


if __name__ == "__main__":
    main()
