"""ONNX's three operators as linattn calls. Nothing here computes: it moves, repeats, pads and casts.

Each function takes a node's inputs and attributes under ONNX's names, and returns its outputs in order.
"""

import numpy as np

import linattn


def _heads(x, count):
    """[B,T,H*D] as [B,T,H,D]."""
    return x.reshape(*x.shape[:2], count, x.shape[2] // count)


def _merged(x):
    return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])


def linear_attention(
    device,
    query,
    key,
    value,
    past_state=None,
    decay=None,
    beta=None,
    *,
    outputs,
    q_num_heads,
    kv_num_heads,
    v_num_heads=0,
    update_rule="gated_delta",
    scale=0.0,
):
    # Where query heads share a state, each gets a copy of it.
    heads, copies = v_num_heads or kv_num_heads, q_num_heads // kv_num_heads
    tokens = {"k": _heads(key, kv_num_heads), "v": _heads(value, heads)}
    if decay is not None:
        tokens["g"] = decay if decay.shape[2] == heads else _heads(decay, heads)
    if beta is not None:
        tokens["beta"] = np.broadcast_to(beta, (*beta.shape[:2], heads))
    tokens = {name: np.repeat(x, copies, 2) for name, x in tokens.items()} | {"q": _heads(query, q_num_heads)}
    initial = None if past_state is None else np.repeat(past_state, copies, 1)

    def first(count):
        inputs = {name: x[:, :count] for name, x in tokens.items()} | {"initial_state": initial}
        result = linattn.run(
            "gated_delta_rule", inputs, device, scale=scale or None, delta="delta" in update_rule
        )
        state = result["final_state"][:, ::copies]
        return _merged(result["out"]), state.astype((query if past_state is None else past_state).dtype)

    out, state = first(query.shape[1])
    if outputs < 3:
        return out, state
    trajectory = np.empty((*query.shape[:2], *state.shape[1:]), state.dtype)
    for token in range(query.shape[1]):
        trajectory[:, token] = first(token + 1)[1]
    return out, state, trajectory


def causal_conv_with_state(
    device, input, weight, bias=None, past_state=None, *, outputs, activation="none", dilation=1
):
    taps = np.zeros((len(weight), (weight.shape[2] - 1) * dilation + 1), weight.dtype)
    taps[:, ::dilation] = weight[:, 0]
    x, given = input.swapaxes(1, 2), {"conv_weight": taps, "conv_bias": bias, "conv_state": past_state}
    if activation == "none":  # short_conv with both of its gates open
        bcx = np.concatenate([np.ones_like(x), np.ones_like(x), x], 2)
        result = linattn.run("short_conv", {"bcx": bcx, **given}, device)
    else:
        result = linattn.run("conv_silu", {"x": x, **given}, device)
        result |= linattn.run(
            "conv_state_update", {"x": x, "conv_state": past_state}, device, width=taps.shape[1]
        )
    return result["out"].swapaxes(1, 2), result["conv_state"].astype(input.dtype)


def _hidden(mask):
    return False if mask.dtype == bool else -np.inf


def _restricted(mask, visible):
    return visible if mask is None else np.where(visible, mask, mask.dtype.type(_hidden(mask)))


def attention(
    device,
    Q,
    K,
    V,
    attn_mask=None,
    past_key=None,
    past_value=None,
    nonpad_kv_seqlen=None,
    *,
    outputs,
    q_num_heads=None,
    kv_num_heads=None,
    scale=None,
    softcap=0.0,
    is_causal=0,
    left_window_size=-1,
    right_window_size=-1,
    softmax_precision=None,
    qk_matmul_output_mode=0,
):
    """Returns the output and the cache, never the scores. Softmax is always in float32."""
    if Q.ndim == 3:
        q, k, v = _heads(Q, q_num_heads), _heads(K, kv_num_heads), _heads(V, kv_num_heads)
    else:
        q, k, v = (x.swapaxes(1, 2) for x in (Q, K, V))
    cache, past = linattn.KVCache(), 0
    if past_key is not None:
        past = past_key.shape[2]
        earlier = {"k": past_key.swapaxes(1, 2), "v": past_value.swapaxes(1, 2)}
        linattn.run("kv_cache_update", earlier, device, state=cache)
    queries, keys, mask = q.shape[1], past + k.shape[1], attn_mask
    if mask is not None:
        padding = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
        mask = np.pad(mask, padding, constant_values=_hidden(mask))

    # ONNX puts the first query at `start`; linattn puts the last query at the last key.
    params, key, start = {"scale": scale, "softcap": softcap or None}, np.arange(keys), past
    if nonpad_kv_seqlen is not None:
        lengths = nonpad_kv_seqlen.reshape(-1, 1, 1, 1)
        mask, start = _restricted(mask, key < lengths), lengths - queries
    ahead = key - (start + np.arange(queries)[:, None])
    if is_causal and np.all(start == keys - queries):
        params |= {"causal": True, "window": left_window_size + 1 or None}
    else:
        if is_causal or right_window_size >= 0:
            mask = _restricted(mask, ahead <= (0 if is_causal else right_window_size))
        if left_window_size >= 0:
            mask = _restricted(mask, -ahead <= left_window_size)

    inputs = {"q": q, "k": k, "v": v, "mask": mask}
    out = linattn.run("attention", inputs, device, state=cache if past else None, **params)["out"]
    present = (x.swapaxes(1, 2).astype(K.dtype) for x in cache.arrays().values())
    return _merged(out) if Q.ndim == 3 else out.swapaxes(1, 2), *present
