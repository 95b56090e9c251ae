// Up to TOKENS tentative tokens of each sequence through the whole layer, reading and writing the state once.
// The formulas and the buffers are those of delta_step.cl, and step.h says what a work-group owns.
//
// The state first takes the tokens that were kept of the last such launch, from the half of the journal at the
// span's cursor, and is stored. The eighth word of the span says how many those are. The new tokens then go
// through S in registers, and into the journal's other half. So dropping some of them needs no work.

#include "step.h"

#define WINDOW (W - 1 + TOKENS)  // a channel's inputs

KERNEL {
    const int tiles = CEIL_DIV(V, COLUMNS), first_column = GROUP_ID % tiles * COLUMNS;
    const int head = GROUP_ID / tiles % p.heads, index = GROUP_ID / tiles / p.heads;
    const Span span = load_span(PASS index);
    const int kept = LDI(spans, 12 * index + 7);
    if (span.left == 0) return;
    const int key_head = head / (p.heads / p.key_heads), keys = p.key_heads * K;
    const bool owns_key = first_column == 0 && head % (p.heads / p.key_heads) == 0;
    const int quad = LOCAL_ID % QUADS, lane = LOCAL_ID / QUADS, column = first_column + 4 * quad;
    const int matrix = span.row * p.heads + head;
    const int old_entries = (span.row * p.ring + span.cursor) * p.entry_size;
    const int new_entries = (span.row * p.ring + TOKENS - span.cursor) * p.entry_size;

    // Every load is issued before the first store. A kept token is staged like a new one, with its gates in
    // place of q and what it wrote in place of v.
    float earlier[ROUNDS * TOKENS], inputs[ROUNDS * WINDOW], taps[ROUNDS * W], biases[ROUNDS];
    int channels[ROUNDS];
    EACH(n, ROUNDS) {
        const int i = n * GROUP + LOCAL_ID, place = place_of(PASS i, head, key_head, first_column);
        const int part = i < K ? JOURNAL_GATES + head * GATES + i % GATES : i < 2 * K ? place : JOURNAL_WRITTEN + place;
        EACH(t, TOKENS) earlier[n * TOKENS + t] = t < kept ? LD(journal, old_entries + t * p.entry_size + part) : 0.0f;
        channels[n] = min(i / K, 2) * keys + place;
    }
    float4 s[ROWS];
    EACH(r, ROWS) {
        const int i = r * LANES + lane;
        s[r] = LD_QUAD(state, (matrix * K + i) * V + column, i < K ? V - column : 0);
    }
    EACH(n, ROUNDS) {
        EACH(t, W - 1) {
            const int position = kept + t - (W - 1);
            inputs[n * WINDOW + t] = position < 0 ? past_input(PASS span.past_row, channels[n], position)
                                                  : LD(journal, old_entries + position * p.entry_size + JOURNAL_INPUTS + channels[n]);
        }
        EACH(t, TOKENS) inputs[n * WINDOW + W - 1 + t] = t < span.count ? conv_input(PASS span.first + t, t, 0, channels[n]) : 0.0f;
        EACH(t, W) taps[n * W + t] = LD(conv_weight, channels[n] * W + t);
        biases[n] = HAS(conv_bias) ? LD(conv_bias, channels[n]) : 0.0f;
    }
    const int own_token = min(LOCAL_ID, span.count - 1), own_unit = (span.first + own_token) * p.heads + head;
    const float2 own_gates = make2(HAS(g) ? LD(g, own_unit * GATES) : 0.0f, HAS(beta) ? LD(beta, own_unit) : 1.0f);
    const float passed = HAS(skip) ? LD(skip, head) : 0.0f;

    EACH(n, ROUNDS) EACH(t, TOKENS) if (n * GROUP + LOCAL_ID < ITEMS) qkv[t * ITEMS + n * GROUP + LOCAL_ID] = earlier[n * TOKENS + t];
    if (LOCAL_ID < TOKENS) {
        gates[LOCAL_ID] = own_gates;
        EACH(which, 2) sizes[2 * LOCAL_ID + which] = as_uint(1.0f);
    }
    BARRIER();
    uint own_bits = as_uint(qkv[K]);
    EACH(r, ROWS) own_bits += sum_of_bits(s[r]);
    NO_UNROLL for (int t = 0; t < kept; t++) {
        const int at = t * ITEMS, own = at + 2 * K + 4 * quad;
        const float4 written = make4(qkv[own], qkv[own + 1], qkv[own + 2], qkv[own + 3]);
        const float dither = dither_of(scrambled(own_bits) + to_uint(t));
        EACH(r, ROWS) {
            const int i = min(r * LANES + lane, K - 1);
            s[r] = decayed_with_dither(s[r], decay_of(qkv[at + (GATES > 1 ? i : 0)]), qkv[at + K + i] * written, dither);
        }
    }
    if (kept > 0) EACH(r, ROWS) {
        const int i = r * LANES + lane;
        ST_QUAD(state, (matrix * K + i) * V + column, i < K ? V - column : 0, s[r]);
    }
    BARRIER();

    EACH(n, ROUNDS) {
        const int i = n * GROUP + LOCAL_ID;
        // Several groups compute each channel of q and k; only one stores its inputs.
        const bool owns_channel = i < 2 * K ? owns_key : i - 2 * K < min(COLUMNS, V - first_column);
        if (owns_channel) EACH(t, W - 1) ST(next_state, (span.next_row * p.channels + channels[n]) * (W - 1) + t, inputs[n * WINDOW + t]);
        EACH(t, TOKENS) if (t < span.count && i < ITEMS) {
            float value = biases[n];
            EACH(tap, W) value = fma(taps[n * W + tap], inputs[n * WINDOW + t + tap], value);
            qkv[t * ITEMS + i] = value = silu(value);
            if (owns_channel) ST(journal, new_entries + t * p.entry_size + JOURNAL_INPUTS + channels[n], inputs[n * WINDOW + t + W - 1]);
            if (NORM != 0 && i < 2 * K && fabs(value) > LARGE) RAISE(sizes[2 * t + (i < K ? 0 : 1)], as_uint(fabs(value)));
        }
    }
    if (GATES == 1 && first_column == 0 && LOCAL_ID < span.count) ST(journal, new_entries + LOCAL_ID * p.entry_size + JOURNAL_GATES + head, own_gates.x);
    BARRIER();

    NO_UNROLL for (int t = 0; t < span.count; t++) {
        const int at = t * ITEMS, unit = (span.first + t) * p.heads + head, entry = new_entries + t * p.entry_size;
        const float2 shrink = make2(shrink_of(PASS 2 * t), shrink_of(PASS 2 * t + 1));
        float4 by_key = splat4(0.0f), by_query = splat4(0.0f), products = splat4(0.0f);
        UNROLL for (int r = 0; r < ROWS; r++) {
            const int i = r * LANES + lane;
            if (i < K) {
                const float query = qkv[at + i] * shrink.x, key = qkv[at + K + i] * shrink.y;
                const float2 decay = decay_of(GATES > 1 ? LD(g, unit * GATES + i) : gates[t].x);
                s[r] *= decay.x + decay.y;
                by_key = fma(s[r], splat4(key), by_key);
                by_query = fma(s[r], splat4(query), by_query);
                products += make4(query * query, key * key, query * key, 0.0f);
            }
        }
        add_up(PASS by_key, by_query, products);

        products = totals[2 * QUADS];
        const float2 epsilons = NORM_EPSILON * shrink * shrink;
        const float key_norm = NORM != 0 ? rsqrt(products.y + epsilons.y) : 1.0f;
        const int own = at + 2 * K + 4 * quad;
        const float4 value = make4(qkv[own], qkv[own + 1], qkv[own + 2], qkv[own + 3]);
        const float4 written = gates[t].y * (DELTA != 0 ? value - key_norm * totals[quad] : value);
        EACH(r, ROWS) s[r] = fma(splat4(qkv[at + K + min(r * LANES + lane, K - 1)] * shrink.y * key_norm), written, s[r]);
        if (lane == 0) {
            by_query = (products.z * key_norm) * written + totals[QUADS + quad];
            const float factor = NORM != 0 ? p.scale * rsqrt(products.x + epsilons.x) : p.scale;
            ST_QUAD(result, unit * V + column, V - column, HAS(skip) ? factor * by_query + passed * value : factor * by_query);
            ST_QUAD(journal, entry + JOURNAL_WRITTEN + head * V + column, V - column, written);
        }
        EACH(n, CEIL_DIV(K, GROUP)) {
            const int i = n * GROUP + LOCAL_ID;
            if (i < K && owns_key) ST(journal, entry + key_head * K + i, qkv[at + K + i] * shrink.y * key_norm);
            if (i < K && GATES > 1 && first_column == 0) ST(journal, entry + JOURNAL_GATES + head * GATES + i, LD(g, unit * GATES + i));
        }
    }
}
