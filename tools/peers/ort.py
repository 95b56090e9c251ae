"""onnxruntime on the CPU, through its com.microsoft operators."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from linattn.bench.workloads import Attention, DeltaLayer, Inputs, Workload
from peers.contender import Entry, HostEntry, cores

_CONTRIB = "com.microsoft"


def _session(nodes: list[Any], feeds: Inputs, outputs: list[str], constants: Inputs) -> Any:
    graph = helper.make_graph(
        nodes,
        "layer",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
            for name, x in feeds.items()
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(x, name) for name, x in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB, 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    options.log_severity_level = 4
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _bound(session: Any, feeds: Inputs, states: Inputs, out: np.ndarray) -> Callable[[], np.ndarray]:
    """A call in which each state's past and present are one buffer."""
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in (feeds | states).items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output("out", onnxruntime.OrtValue.ortvalue_from_numpy(out))
    for name in states:
        binding.bind_ortvalue_output(f"new_{name}", values[name])

    def call(_alive: Any = (feeds, states, values)) -> np.ndarray:
        session.run_with_iobinding(binding)
        return out

    return call


def _delta_nodes(w: DeltaLayer, channels_last: bool) -> list[Any]:
    node = helper.make_node
    source, target = ("qkv", "mixed") if channels_last else ("across", "convolved")
    conv = node(
        "CausalConvWithState",
        [source, "weight", "", "conv"],
        [target, "new_conv"],
        domain=_CONTRIB,
        activation="silu",
        channels_last=1 if channels_last else None,
    )
    before = node("Transpose", ["qkv"], ["across"], perm=[0, 2, 1])
    after = node("Transpose", ["convolved"], ["mixed"], perm=[0, 2, 1])
    nodes = [conv] if channels_last else [before, conv, after]
    nodes.append(node("Split", ["mixed", "widths"], ["q", "k", "v"], axis=2))
    for x in "qk":
        nodes += [
            node("Reshape", [x, "by_head"], [f"{x}_heads"]),
            node("LpNormalization", [f"{x}_heads"], [f"{x}_unit"], axis=-1, p=2),
            node("Reshape", [f"{x}_unit", "flat"], [f"{x}_normed"]),
        ]
    rule = node(
        "LinearAttention",
        ["q_normed", "k_normed", "v", "state", "g", "beta"],
        ["out", "new_state"],
        domain=_CONTRIB,
        q_num_heads=w.k_heads,
        kv_num_heads=w.v_heads,
        update_rule="gated_delta",
    )
    return [*nodes, rule]


def _delta(w: DeltaLayer, channels_last: bool) -> Callable[[], np.ndarray]:
    feeds = w.inputs()
    keys = w.k_heads * w.head
    constants = {
        "weight": feeds.pop("conv_weight")[:, None],
        "widths": np.array([keys, keys, w.v_heads * w.head]),
        "by_head": np.array([0, 0, w.k_heads, w.head]),
        "flat": np.array([0, 0, keys]),
    }
    taps = (w.width - 1, w.channels) if channels_last else (w.channels, w.width - 1)
    states = {
        "conv": np.zeros((w.batch, *taps), np.float32),
        "state": np.zeros((w.batch, w.v_heads, w.head, w.head), np.float32),
    }
    outputs = ["out", "new_conv", "new_state"]
    session = _session(_delta_nodes(w, channels_last), feeds | states, outputs, constants)
    if w.past:
        past = {name: x for name, x in w.past_inputs().items() if name in feeds}
        _, states["conv"], states["state"] = session.run(outputs, past | states)
    return _bound(session, feeds, states, np.empty((w.batch, w.tokens, w.v_heads * w.head), np.float32))


def _attention(w: Attention) -> Callable[[], np.ndarray]:
    keys = w.past + w.tokens
    feeds = {name: x.reshape(w.batch, w.tokens, -1) for name, x in w.inputs().items()}
    feeds |= {"last": np.full(w.batch, keys - 1, np.int32), "total": np.array(keys, np.int32)}
    states = {f"{name}_cache": np.zeros((w.batch, w.kv_heads, keys, w.head), np.float32) for name in "kv"}
    if w.past:
        past = w.past_inputs()
        for name in "kv":
            states[f"{name}_cache"][:, :, : w.past] = past[name].swapaxes(1, 2)
    outputs = ["out", "new_k_cache", "new_v_cache"]
    node = helper.make_node(
        "GroupQueryAttention",
        ["q", "k", "v", "k_cache", "v_cache", "last", "total"],
        outputs,
        domain=_CONTRIB,
        num_heads=w.q_heads,
        kv_num_heads=w.kv_heads,
    )
    return _bound(_session([node], feeds | states, outputs, {}), feeds, states, np.empty_like(feeds["q"]))


def enter(contender: str, workload: Workload) -> Entry:
    if isinstance(workload, Attention):
        return HostEntry({"GroupQueryAttention": lambda: _attention(workload)})
    assert isinstance(workload, DeltaLayer)
    return HostEntry(
        {"channels last": lambda: _delta(workload, True), "channels first": lambda: _delta(workload, False)}
    )


def describe(contender: str) -> dict[str, object]:
    return {"name": "onnxruntime", "version": onnxruntime.__version__}
