"""Chooses the kernels for a delta rule, by mode, capability and measured crossover."""

from __future__ import annotations

from linattn.operators.delta import chunked, cpu, recurrent, staged
from linattn.operators.delta.rule import Rule
from linattn.operators.slabs import Sequences
from linattn.runtime.graph import Graph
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


def fuses_step(graph: Graph, sequences: Sequences, mode: str) -> bool:
    """Whether one launch does all of a call, down to the convolution state and the journal's cursor."""
    return sequences.is_step and mode in ("auto", "recurrent") and graph.caps.language != "host"


def moves_conv_state(graph: Graph, sequences: Sequences, mode: str) -> bool:
    """Whether `add_rule` also writes the next convolution state."""
    if mode == "staged" or graph.caps.language == "host":
        return False
    # On a GPU it comes from a sequence's last chunk, so an empty sequence needs a launch of its own.
    return "cpu" in graph.caps.features or all(start < end for start, end in sequences.parts)


def add_rule(graph: Graph, rule: Rule, sequences: Sequences, mode: str) -> None:
    # Chunks need one gate for a whole head, and do not keep a journal.
    may_chunk = mode != "recurrent" and rule.gates == 1 and rule.journal is None

    def chunks_pay(crossover: Knob) -> bool:
        return may_chunk and (mode == "chunked" or sequences.longest >= graph.device.knob(crossover))

    on_host = graph.caps.language == "host"
    if rule.journal is None and (mode == "staged" or (on_host and mode == "chunked")):
        staged.add_staged(graph, rule, sequences)
    elif "cpu" in graph.caps.features:
        cpu.add_cpu(graph, rule, sequences, cpu.CHUNKS if chunks_pay(CPU_FROM) else cpu.TOKENS)
    elif fuses_step(graph, sequences, mode):
        recurrent.add_step(graph, rule, sequences)
    elif chunks_pay(MATRIX_FROM) and (variant := chunked.on_matrix_units(graph, rule, sequences)):
        chunked.add_chunked(graph, rule, sequences, variant)
    elif chunks_pay(CHUNKS_FROM) and rule.result is not None and not on_host:
        chunked.add_chunked(graph, rule, sequences, chunked.portable(graph, rule))
    else:
        recurrent.add_recurrent(graph, rule, sequences)
