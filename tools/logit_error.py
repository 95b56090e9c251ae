#!/usr/bin/env python3
"""Measures how far each format of the KV cache moves a model's logits from PyTorch's, in float32.

With --precisions it measures those of `linattn.load_model` instead.
"""

from __future__ import annotations

import os
from typing import Any

import click
import torch
import transformers

import linattn
from linattn.accuracy import relative_error
from linattn.transformers import DeviceCache, patch

PROMPT = "Explain how a lighthouse works, and tell the story of its keeper."
FORMATS = [(None, None), ("float16", "float16"), ("int8", "int8"), ("fp8", "fp8"), ("int8", "fp8")]
PRECISIONS = [
    ("float32", None),
    ("bfloat16", None),
    ("float16", None),
    ("bfloat16", "q8_0"),
    ("bfloat16", "q4_0"),
]


def row(labels: str, logits: torch.Tensor, exact: torch.Tensor) -> str:
    divergence = (exact.softmax(-1) * (exact.log_softmax(-1) - logits.log_softmax(-1))).sum(-1).mean()
    same = int((logits.argmax(-1) == exact.argmax(-1)).sum())
    return (
        f"| {labels} | {relative_error(logits, exact):.1e} "
        f"| {(logits - exact).abs().max():.2g} | {divergence:.1e} | {same} of {len(exact)} |"
    )


@click.command(help=__doc__)
@click.option("--backend", default="auto", help="The device of linattn.")
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A name or a folder.")
@click.option("--tokens", type=click.IntRange(1), default=256, help="The length of the reply.")
@click.option("--precisions", is_flag=True, help="Compare the precisions of load_model.")
@torch.no_grad()
def main(backend: str, name: str, tokens: int, precisions: bool) -> None:
    name = os.path.expanduser(name)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chat = [{"role": "user", "content": PROMPT}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    # Every format reads PyTorch's own greedy reply, so that one other token does not change the rest.
    ids = model.generate(**prompt, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)[:, :-1]
    exact = model(ids, logits_to_keep=tokens).logits[0].double()

    labels = "`dtype` | `quantize`" if precisions else "Keys | Values"
    click.echo(f"| {labels} | Logit error | Largest difference | Mean KL, nats | Same top token |")
    click.echo("|---|---|---|---|---|---|")
    if precisions:
        for dtype, quantize in PRECISIONS:
            found = linattn.load_model(name, backend, dtype=dtype, quantize=quantize).logits(ids[0].tolist())
            click.echo(
                row(f"{dtype} | {quantize or 'none'}", torch.from_numpy(found[-tokens:]).double(), exact)
            )
        return
    patch(model, backend)
    for k_format, v_format in FORMATS:
        cache = DeviceCache(k_format=k_format, v_format=v_format)
        logits = model(ids, cache=cache, logits_to_keep=tokens).logits[0].double()
        click.echo(row(f"{k_format or 'float32'} | {v_format or 'float32'}", logits, exact))


if __name__ == "__main__":
    main()
