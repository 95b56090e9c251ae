"""The op `accept_drafts`."""

from __future__ import annotations

from typing import Any

from linattn import dtypes
from linattn.operators.base import Input, Op, Signature, Spec
from linattn.operators.call import OUTPUT, Call, Exact, StepPlan, Tensors
from linattn.operators.sample import reference
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel

_MOST_ROWS = 4096


def _host(a: Any) -> None:
    a.result[: a.items] = reference.accept_drafts(a.tokens[: a.items], a.drafts[: a.items])["out"]


ACCEPT_DRAFTS = Kernel("accept_drafts", reads="tokens drafts", writes="result", ints="items", host=_host)


def _accept_drafts(signature: Signature) -> Call:
    for name in signature.op.inputs:
        signature.match(name)
    rows = signature.within("S", "tokens", 0, _MOST_ROWS)

    def launch(graph: Graph, tensors: Tensors) -> None:
        graph.launch_items(
            ACCEPT_DRAFTS,
            rows,
            tokens=tensors["tokens"],
            drafts=tensors["drafts"],
            result=tensors[OUTPUT + "out"],
        )

    return Call(signature, {"out": Spec((rows,), dtypes.INT32)}, StepPlan(Exact(launch)))


Op(
    "accept_drafts",
    "Counts, from each row on, the rows in a run whose drawn token is their draft.",
    {
        "tokens": Input("S", "what was drawn from each row of logits", types=(dtypes.INT32,)),
        "drafts": Input("S", "the guess at each; a negative one ends a run", types=(dtypes.INT32,)),
    },
    {"out": "S"},
    {},
    _accept_drafts,
    reference.accept_drafts,
)
