#!/usr/bin/env python3
"""Measures how far each format of the KV cache moves a model's logits from PyTorch's, in float32."""

from __future__ import annotations

from typing import Any

import click
import torch
import transformers

from linattn.accuracy import relative_error
from linattn.transformers import DeviceCache, patch

PROMPT = "Explain how a lighthouse works, and tell the story of its keeper."
FORMATS = [(None, None), ("float16", "float16"), ("int8", "int8"), ("fp8", "fp8"), ("int8", "fp8")]


@click.command(help=__doc__)
@click.option("--backend", default="auto", help="The device of the patched model.")
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A name or a folder.")
@click.option("--tokens", type=click.IntRange(1), default=256, help="The length of the reply.")
@torch.no_grad()
def main(backend: str, name: str, tokens: int) -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chat = [{"role": "user", "content": PROMPT}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    # Every format reads PyTorch's own greedy reply, so that one other token does not change the rest.
    ids = model.generate(**prompt, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)[:, :-1]
    exact = model(ids, logits_to_keep=tokens).logits[0].double()

    patch(model, backend)
    click.echo("| Keys | Values | Logit error | Largest difference | Mean KL, nats | Same top token |")
    click.echo("|---|---|---|---|---|---|")
    for k_format, v_format in FORMATS:
        cache = DeviceCache(k_format=k_format, v_format=v_format)
        logits = model(ids, cache=cache, logits_to_keep=tokens).logits[0].double()
        divergence = (exact.softmax(-1) * (exact.log_softmax(-1) - logits.log_softmax(-1))).sum(-1).mean()
        same = int((logits.argmax(-1) == exact.argmax(-1)).sum())
        click.echo(
            f"| {k_format or 'float32'} | {v_format or 'float32'} | {relative_error(logits, exact):.1e} "
            f"| {(logits - exact).abs().max():.2g} | {divergence:.1e} | {same} of {tokens} |"
        )


if __name__ == "__main__":
    main()
