// One token of each sequence through the whole layer, reading and writing the state once:
//   q, k, v = silu(conv(x)), q and k normalised      (as given, if there is no conv_weight)
//   S = exp(g) S;  w = beta (v - S^T k);  out = scale (S^T q + (k . q) w) + skip v;  S += k (x) w
// Without DELTA, w = beta v.
//
//   x [tokens, channels], or q [tokens, Hk, K] beside k and v;  g [tokens, Hv, GATES];  beta [tokens, Hv]
//   state [slots, Hv, K, V];  result [tokens, Hv, V];  next_state, the new convolution state
//
// If p.side is not negative, sequence i has token i and slot i, and its convolution state is on that one
// of p.sides sides. The loads then need not wait for the table.
//
// step.h says what a work-group owns.

#include "state_source.h"
#include "step.h"

KERNEL {
    const int tiles = CEIL_DIV(V, COLUMNS), first_column = GROUP_ID % tiles * COLUMNS;
    const int head = GROUP_ID / tiles % p.heads, index = GROUP_ID / tiles / p.heads;
    int token = index, row = index, past_row = index * p.sides + p.side;
    if (p.side < 0) {
        const Span span = load_span(PASS index);
        if (span.left == 0) return;
        token = span.first;
        row = span.row;
        past_row = span.past_row;
    }
    const int next_row = past_row ^ (p.sides - 1);
    const int key_head = head / (p.heads / p.key_heads), keys = p.key_heads * K;
    const bool owns_key = first_column == 0 && head % (p.heads / p.key_heads) == 0;
    const int quad = LOCAL_ID % QUADS, lane = LOCAL_ID / QUADS, column = first_column + 4 * quad;
    const int unit = token * p.heads + head, matrix = row * p.heads + head;

    // Every load is issued before the first store, so that they all wait together. The few that the
    // convolution needs go first.
    float inputs[ROUNDS * W], taps[ROUNDS * W], biases[ROUNDS];
    int channels[ROUNDS];
    EACH(n, ROUNDS) {
        const int i = n * GROUP + LOCAL_ID;
        const int within = place_of(PASS i, head, key_head, first_column);
        const int channel = channels[n] = min(i / K, 2) * keys + within;
        if (HAS(conv_weight)) {
            EACH(t, W) {
                inputs[n * W + t] = conv_input(PASS token, t - (W - 1), past_row, channel);
                taps[n * W + t] = LD(conv_weight, channel * W + t);
            }
            biases[n] = HAS(conv_bias) ? LD(conv_bias, channel) : 0.0f;
        } else if (i < K) {
            inputs[n * W] = LD(x, token * keys + within);
        } else {
            inputs[n * W] = i < 2 * K ? LD(k, token * keys + within) : LD(v, token * p.heads * V + within);
        }
    }
    const float gate = HAS(g) ? LD(g, unit * GATES) : 0.0f;
    const float strength = HAS(beta) ? LD(beta, unit) : 1.0f, passed = HAS(skip) ? LD(skip, head) : 0.0f;
    const int position = HAS(journal) ? load_span(PASS index).cursor : 0;
    float4 s[ROWS];
    EACH(r, ROWS) {
        const int i = r * LANES + lane;
        s[r] = LD_STATE_QUAD(p.fresh != 0, (matrix * K + i) * V + column, i < K ? V - column : 0);
    }

    if (LOCAL_ID == 0) EACH(which, 2) sizes[which] = as_uint(1.0f);
    BARRIER();
    const int entry = (row * p.ring + position) * p.entry_size;
    if (HAS(journal) && GATES == 1 && LOCAL_ID == GROUP - 1 && first_column == 0) ST(journal, entry + JOURNAL_GATES + head, gate);
    EACH(n, ROUNDS) {
        const int i = n * GROUP + LOCAL_ID;
        float value = inputs[n * W];
        if (HAS(conv_weight)) {
            value = biases[n];
            EACH(t, W) value = fma(taps[n * W + t], inputs[n * W + t], value);
            value = silu(value);
            // Several groups compute each channel of q and k; only one moves its convolution state on.
            if (i < 2 * K ? owns_key : i - 2 * K < min(COLUMNS, V - first_column)) {
                EACH(t, W - 1) ST(next_state, (next_row * p.channels + channels[n]) * (W - 1) + t, inputs[n * W + t + 1]);
                if (HAS(journal)) ST(journal, entry + JOURNAL_INPUTS + channels[n], inputs[n * W + W - 1]);
            }
        }
        if (i < ITEMS) qkv[i] = value;
        if (NORM != 0 && i < 2 * K && fabs(value) > LARGE) RAISE(sizes[i < K ? 0 : 1], as_uint(fabs(value)));
    }
    BARRIER();

    const float2 shrink = make2(shrink_of(PASS 0), shrink_of(PASS 1));
    float2 decays[ROWS];
    uint own_bits = as_uint(qkv[0]);
    float4 by_key = splat4(0.0f), by_query = splat4(0.0f), products = splat4(0.0f);
    UNROLL for (int r = 0; r < ROWS; r++) {
        const int i = r * LANES + lane;
        if (i < K) {
            const float query = qkv[i] * shrink.x, key = qkv[K + i] * shrink.y;
            decays[r] = decay_of(GATES > 1 ? LD(g, unit * GATES + i) : gate);
            by_key = fma(s[r], splat4(key * (decays[r].x + decays[r].y)), by_key);
            by_query = fma(s[r], splat4(query * (decays[r].x + decays[r].y)), by_query);
            own_bits += sum_of_bits(s[r]);
            products += make4(query * query, key * key, query * key, 0.0f);
        }
    }
    add_up(PASS by_key, by_query, products);

    by_key = totals[quad];
    products = totals[2 * QUADS];
    const float2 epsilons = NORM_EPSILON * shrink * shrink;
    const float key_norm = NORM != 0 ? rsqrt(products.y + epsilons.y) : 1.0f;
    const int own = 2 * K + 4 * quad;
    const float4 value = make4(qkv[own], qkv[own + 1], qkv[own + 2], qkv[own + 3]);
    const float4 written = strength * (DELTA != 0 ? value - key_norm * by_key : value);
    const float dither = dither_of(scrambled(own_bits + sum_of_bits(totals[QUADS + quad])));
    UNROLL for (int r = 0; r < ROWS; r++) {
        const int i = r * LANES + lane;
        if (i < K) {
            const float4 added = qkv[K + i] * shrink.y * key_norm * written;
            ST_QUAD(state, (matrix * K + i) * V + column, V - column, decayed_with_dither(s[r], decays[r], added, dither));
        }
    }
    if (lane == 0) {
        by_query = (products.z * key_norm) * written + totals[QUADS + quad];
        const float factor = NORM != 0 ? p.scale * rsqrt(products.x + epsilons.x) : p.scale;
        ST_QUAD(result, unit * V + column, V - column, HAS(skip) ? factor * by_query + passed * value : factor * by_query);
    }

    if (HAS(journal)) {
        if (lane == 0) ST_QUAD(journal, entry + JOURNAL_WRITTEN + head * V + column, V - column, written);
        EACH(n, CEIL_DIV(K, GROUP)) {
            const int i = n * GROUP + LOCAL_ID;
            if (i < K && owns_key) ST(journal, entry + key_head * K + i, qkv[K + i] * shrink.y * key_norm);
            if (i < K && GATES > 1 && first_column == 0) ST(journal, entry + JOURNAL_GATES + head * GATES + i, LD(g, unit * GATES + i));
        }
    }
}
