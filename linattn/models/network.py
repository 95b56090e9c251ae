"""A model's graphs: fused, with a type chosen for each result, and then with their weights on a device."""

from __future__ import annotations

import bisect
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from linattn.api.arrays import Array
from linattn.api.expert_cache import ExpertCache
from linattn.errors import InputError
from linattn.models.forward import Instruction, Role
from linattn.models.fusion import Users, fuse, users_of
from linattn.models.graph import Node, Value
from linattn.models.weights import Rows
from linattn.operators.base import OPS

Weight = Rows | np.ndarray

_PASSES_ON = ("section", "forward")
_RESIDUAL_STREAM = ("add", "experts")  # ops whose inputs join it


def _readers(node: Node, users: Users) -> list[tuple[Node, str]]:
    """The ops that read a node's results, each with the name of its input."""
    found = []
    for user in dict.fromkeys(users[node]):
        if user.op in _PASSES_ON:
            found += _readers(user, users) or [(user, "result")]
        else:
            found += [
                (user, name) for name, x in user.inputs.items() if isinstance(x, Value) and x.node is node
            ]
    return found


def _role(node: Node, users: Users) -> Role:
    if node.op not in OPS or "dtype" not in OPS[node.op].params:
        return None
    readers = _readers(node, users)
    if any(reader.op == "attention" and name in ("q", "k") for reader, name in readers):
        return "mixer"
    is_inside_a_block = bool(readers) and not any(
        reader.op in _RESIDUAL_STREAM or name in ("residual", "result") or reader.params.get("residual_last")
        for reader, name in readers
    )
    may_round = node.op == "linear" and "residual" not in node.inputs and node.params.get("round_x", True)
    return "unbounded" if may_round and is_inside_a_block else "float32"


@dataclass(eq=False)
class Use:
    """A weight that is still in its file, and how the network reads it."""

    weight: Weight
    name: str  # of the input that it is
    experts: int  # if it is a stack of those
    is_looked_up: bool  # whether a token reads only one row
    is_head: bool

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes if isinstance(self.weight, Rows) else 4 * self.weight.size


class PredictorGraphs(NamedTuple):
    """Those of a layer for multi-token prediction."""

    norm: list[Instruction]  # the model's last norm
    layer: list[Instruction]  # from "ids", "positions" and that norm's result, as "hidden"
    head: list[Instruction]  # the model's output matrix

    @property
    def mixer(self) -> Instruction:
        return next(each for each in self.layer if each.state is not None)

    @property
    def up_to_cache(self) -> list[Instruction]:
        """The part of `layer` that its cache needs."""
        return [each for each in self.layer if each.node.serial <= self.mixer.node.serial]

    def head_of(self, vocabulary: int) -> list[Instruction]:
        """`head`, for only so many of the first ids."""
        *others, product = self.head
        return [*others, product._replace(weights={"weight": product.weights["weight"][:vocabulary]})]


class Network:
    """`body` goes from "ids" and "positions" to the hidden state, and `head` from "hidden" to logits.

    layer_starts: a number below the serials of each decoder layer's nodes, and one above the last's.
    """

    def __init__(self, hidden: Value, logits: Value, layer_starts: Sequence[int], context: int) -> None:
        self.context = context
        self.width = hidden.width
        self.vocabulary = logits.width
        self.layers = len(layer_starts) - 1
        self._layer_starts = layer_starts
        self._states = 0
        self.body = self._instructions(hidden)
        self.head = self._instructions(logits)
        self.mixers = [each for each in self.body if each.state is not None]
        if not self.mixers or len(self.mixers) < self._states:
            raise InputError("the model has no layer that mixes tokens, or has one after its last layer")
        self.has_experts = any(each.node.op == "experts" for each in self.body)
        self.predictor: PredictorGraphs | None = None
        self.nbytes = self.bytes_without_predictor = sum(use.nbytes for use in self.uses())
        self.caches: Sequence[ExpertCache] = ()

    @property
    def digest(self) -> str:
        """Of the ops of `body`, their parameters, what each reads, and their vectors on the device."""
        numbers = {each.node: number for number, each in enumerate(self.body)}
        digest = hashlib.sha256()
        for node, weights, *_ in self.body:
            reads = {name: numbers[x.node] for name, x in node.inputs.items() if isinstance(x, Value)}
            digest.update(repr((node.op, node.params, reads, list(weights))).encode())
            for weight in (weight for weight in weights.values() if weight.format is None):
                digest.update(weight.numpy().tobytes())
        return digest.hexdigest()

    def add_predictor(self, normed: Value, predicted: Value, logits: Value) -> None:
        graphs = PredictorGraphs(*map(self._instructions, (normed, predicted, logits)))
        mixers = [each.node for each in graphs.layer if each.state is not None]
        if [(node.op, node.params.get("window")) for node in mixers] != [("attention", None)]:
            raise InputError("expected a predictor whose only mixer is one attention, with no window")
        self.predictor = graphs
        self.nbytes = sum(use.nbytes for use in self.uses())

    def drop_predictor(self) -> None:
        self.predictor = None
        self.nbytes = self.bytes_without_predictor

    @property
    def _all(self) -> list[Instruction]:
        return [each for graph in (self.body, self.head, *(self.predictor or ())) for each in graph]

    def _instructions(self, result: Value) -> list[Instruction]:
        nodes = fuse(result)
        users = users_of(nodes)
        instructions = []
        for node in nodes:
            layer = bisect.bisect(self._layer_starts, node.serial) - 1
            state = self._states if node.has_state else None
            self._states += node.has_state
            instructions.append(
                Instruction(node, {}, _role(node, users), layer if 0 <= layer < self.layers else None, state)
            )
        return instructions

    def uses(self) -> list[Use]:
        """Of the weights that are still in their files, in order. Several nodes may have the same one."""
        uses: dict[int, Use] = {}
        heads = {each.node for each in self.head}
        for node, *_ in self._all:
            experts = node.value("router_logits").width if node.op == "experts" else 0
            for name, x in node.inputs.items():
                if not isinstance(x, Value):
                    use = uses.setdefault(id(x), Use(x, name, experts, isinstance(x, Rows), False))
                    use.is_looked_up &= node.op == "embedding"
                    use.is_head |= node in heads
        return list(uses.values())

    def take_weights(self, arrays: Mapping[Use, Array], caches: Sequence[ExpertCache] = ()) -> None:
        """Takes each of its `uses` on a device, and lets go of the files."""
        by_id = {id(use.weight): array for use, array in arrays.items()}
        for node, weights, *_ in self._all:
            weights.update(
                {name: by_id[id(x)] for name, x in node.inputs.items() if not isinstance(x, Value)}
            )
        for node, weights, *_ in self._all:
            node.inputs = {name: x for name, x in node.inputs.items() if name not in weights}
        self.caches = caches
