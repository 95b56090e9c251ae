// One token of each sequence through the whole layer, reading and writing the state once:
//   q, k, v = silu(conv(x)), q and k normalised      (as given, if there is no conv_weight)
//   S = exp(g) S;  w = beta (v - S^T k);  out = scale (S^T q + (k . q) w);  S += k (x) w
//
//   x [rows, channels], or q [rows, Hk, K] beside k and v;  g [rows, Hv, GATES];  beta [rows, Hv]
//   state [rows, Hv, K, V];  result [rows, Hv, V];  next_state, the new convolution state
//
// A work-group owns COLUMNS columns of one head's S. An invocation keeps four adjacent columns of
// every LANES-th row in registers, so a subgroup's loads are contiguous.

#include "include/conv_input.h"
#include "include/gates.h"
#include "include/journal.h"
#include "include/state_source.h"

#define QUADS (COLUMNS / 4)
#define LANES (GROUP / QUADS)
#define ROWS CEIL_DIV(K, LANES)

// Several groups compute each channel of q and k; only its `owner` moves the convolution state on.
INLINE float convolve(CONTEXT int row, int channel, bool owner) {
    float inputs[W];
    UNROLL for (int i = 0; i < W; i++) inputs[i] = conv_input(PASS row, i - (W - 1), row, channel);
    float y = HAS(conv_bias) ? LD(conv_bias, channel) : 0.0f;
    UNROLL for (int i = 0; i < W; i++) y = fma(LD(conv_weight, channel * W + i), inputs[i], y);
    if (owner) {
        UNROLL for (int i = 1; i < W; i++) ST(next_state, (row * p.channels + channel) * (W - 1) + i - 1, inputs[i]);
        if (HAS(journal)) ST(journal, journal_slot(PASS row, 0) + JOURNAL_INPUTS + channel, inputs[W - 1]);
    }
    return silu(y);
}

KERNEL {
    const int tiles = CEIL_DIV(V, COLUMNS), first_column = GROUP_ID % tiles * COLUMNS;
    const int head = GROUP_ID / tiles % p.heads, row = GROUP_ID / tiles / p.heads;
    const int key_head = head / (p.heads / p.key_heads), keys = p.key_heads * K;
    const bool owns_key = first_column == 0 && head % (p.heads / p.key_heads) == 0;
    const int quad = LOCAL_ID % QUADS, lane = LOCAL_ID / QUADS, column = first_column + 4 * quad;
    const int unit = row * p.heads + head;

    // These loads are issued first, so that their latency covers the convolution.
    float4 s[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        const int i = r * LANES + lane;
        s[r] = LD_STATE_QUAD(p.fresh != 0, (unit * K + i) * V + column, i < K ? V - column : 0);
    }
    const float gate = HAS(g) ? LD(g, unit * GATES) : 0.0f;
    const float strength = HAS(beta) ? LD(beta, unit) : 1.0f;
    const int slot = HAS(journal) ? journal_slot(PASS row, 0) : 0;

    // qkv = | q | k | this group's part of v |
    UNROLL for (int round = 0; round < CEIL_DIV(2 * K + COLUMNS, GROUP); round++) {
        const int i = round * GROUP + LOCAL_ID;
        const bool is_key = i < 2 * K;
        const int within = is_key ? key_head * K + i % K : head * V + first_column + i - 2 * K;
        if (i < 2 * K + COLUMNS) {
            float value = 0.0f;
            if (is_key || first_column + i - 2 * K < V) {
                if (HAS(conv_weight)) value = convolve(PASS row, min(i / K, 2) * keys + within, owns_key || !is_key);
                else if (i < K) value = LD(x, row * keys + within);
                else value = is_key ? LD(k, row * keys + within) : LD(v, row * p.heads * V + within);
            }
            qkv[i] = value;
        }
    }
    BARRIER();

    float4 by_key = splat4(0.0f), by_query = splat4(0.0f), products = splat4(0.0f);
    UNROLL for (int r = 0; r < ROWS; r++) {
        const int i = r * LANES + lane;
        if (i < K) {
            const float query = qkv[i], key = qkv[K + i];
            s[r] = decayed_by(s[r], decay_of(GATES > 1 ? LD(g, unit * GATES + i) : gate));
            by_key = fma(s[r], splat4(key), by_key);
            by_query = fma(s[r], splat4(query), by_query);
            products += make4(query * query, key * key, query * key, 0.0f);
        }
    }
    partial[LOCAL_ID] = by_key;
    partial[GROUP + LOCAL_ID] = by_query;
    if (quad == 0) partial[2 * GROUP + lane] = products;
    BARRIER();

    by_key = products = splat4(0.0f);
    UNROLL for (int l = 0; l < LANES; l++) {
        by_key += partial[l * QUADS + quad];
        products += partial[2 * GROUP + l];
    }
    const float key_norm = NORM != 0 ? rsqrt(products.y + NORM_EPSILON) : 1.0f;
    const int own = 2 * K + 4 * quad;
    float4 written = make4(qkv[own], qkv[own + 1], qkv[own + 2], qkv[own + 3]);
    if (HAS(beta)) written = strength * (written - key_norm * by_key);
    UNROLL for (int r = 0; r < ROWS; r++) {
        const int i = r * LANES + lane;
        if (i < K) ST_QUAD(state, (unit * K + i) * V + column, V - column, fma(splat4(qkv[K + i] * key_norm), written, s[r]));
    }
    if (lane == 0) {
        by_query = (products.z * key_norm) * written;
        UNROLL for (int l = 0; l < LANES; l++) by_query += partial[GROUP + l * QUADS + quad];
        const float factor = NORM != 0 ? p.scale * rsqrt(products.x + NORM_EPSILON) : p.scale;
        ST_QUAD(result, unit * V + column, V - column, factor * by_query);
    }

    if (HAS(journal)) {
        if (lane == 0) ST_QUAD(journal, slot + JOURNAL_WRITTEN + head * V + column, V - column, written);
        for (int i = LOCAL_ID; i < K && first_column == 0; i += GROUP) {
            if (owns_key) ST(journal, slot + key_head * K + i, qkv[K + i] * key_norm);
            if (i < GATES) ST(journal, slot + JOURNAL_GATES + head * GATES + i, GATES > 1 ? LD(g, unit * GATES + i) : gate);
        }
        if (LOCAL_ID == 0 && head == 0 && first_column == 0) {
            STW(next_cursor, row, to_uint((slot / p.journal_stride + 1) % p.slots));
        }
    }
}
