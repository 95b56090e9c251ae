// How the movers of delta_scan_matrix.cl get v and store the output: a mover owns four columns of RUN tokens. It reads them
// from x and convolves them, so v never passes through scratch. Without conv_weight, x is v itself.
//
//   taps   shared, [W + 1, COLUMNS / 4]: the group's weights, oldest first, and then its biases
//   spans  has the spans, and from row p.chunks_at on their chunks

#include "../conv/conv_move.h"
#include "../conv/conv_run.h"
#include "../include/gates.h"
#include "../include/journal.h"
#include "scan_tiles.h"

CONSTANT(WINDOW, W - 1 + RUN)
CONSTANT(OWN_TOKENS, RUN)
#define OWN_QUAD (MOVER % QUADS)
#define OWN_TOKEN (MOVER / QUADS * RUN % CHUNK)
#define OWNS_VALUES (MOVERS * RUN <= CHUNK * QUADS || MOVER * RUN < CHUNK * QUADS)

INLINE int value_channel(CONTEXT int head, int column) { return p.channels + (head - p.heads) * V + column; }

// As x_quad, in two steps. The first does not wait for its loads.
INLINE uint4 x_quad_bits(CONTEXT int token, int channel, int valid) {
    const int at = x_index(PASS token, channel), apart = CHANNELS_FIRST != 0 ? p.tokens : 1;
    if (ALIGNED == 0 || CHANNELS_FIRST != 0)
        return make_uint4(LDB(x, at), LDB(x, at + LAST(1) * apart), LDB(x, at + LAST(2) * apart), LDB(x, at + LAST(3) * apart));
    if (x_type == TYPE_F32) return LDW4(x, at);
    const uint2 words = LDW2(x, at);
    return make_uint4(words.x, words.y, 0u, 0u);
}

INLINE float4 x_quad_of(uint4 bits) {
    if (x_type == TYPE_F32) return as_float4(bits);
    if (ALIGNED != 0 && CHANNELS_FIRST == 0) return unpack4(x_type, bits.xy);
    return unpack4(x_type, make_uint2(bits.x | bits.y << 16, bits.z | bits.w << 16));
}

// A barrier must follow.
INLINE void share_taps(CONTEXT int head, int first_column) {
    if (HAS(conv_weight)) EACH(n, CEIL_DIV((W + 1) * COLUMNS, GROUP)) {
        const int item = n * GROUP + LOCAL_ID, tap = item / COLUMNS;
        const int channel = value_channel(PASS head, min(first_column + item % COLUMNS, V - 1));
        if (tap < W) QUAD_FLOAT(taps, 0, item) = LD(conv_weight, channel * W + tap);
        if (tap == W) QUAD_FLOAT(taps, 0, item) = HAS(conv_bias) ? LD(conv_bias, channel) : 0.0f;
    }
}

// v for this mover's tokens, given their inputs. `chunk` is the chunk's row in `spans`, and `tokens` that
// row's first quad. A journal gets the inputs.
INLINE void convolve_window(CONTEXT int chunk, uint4 tokens, int channel, int valid, float4 inputs[WINDOW], INOUT float4 v[OWN_TOKENS]) {
    const int position = to_int(tokens.z) + OWN_TOKEN - (W - 1);
    float4 window[WINDOW];
    EACH(i, WINDOW) window[i] = inputs[i];
    if (position < 0) {
        const int past_row = HAS(conv_state) ? load_span(PASS chunk).past_row : 0;
        EACH(i, W - 1) {
            const float4 past = past_quad(PASS past_row, channel, max(valid, 1), min(position + i, -1));
            window[i] = position + i < 0 ? past : window[i];
        }
    }
    EACH(t, RUN) v[t] = HAS(conv_weight) ? taps[W * QUADS + OWN_QUAD] : window[t];
    if (HAS(conv_weight)) {
        EACH(i, W) {
            const float4 tap = taps[i * QUADS + OWN_QUAD];
            EACH(t, RUN) v[t] = fma(tap, window[t + i], v[t]);
        }
        EACH(t, RUN) v[t] = silu4(v[t]);
        if (HAS(journal) && OWNS_VALUES) {
            const Span span = load_span(PASS chunk);
            EACH(t, RUN) if (OWN_TOKEN + t < span.count) {
                ST_QUAD(journal, later_entry(PASS span, 0, OWN_TOKEN + t) + JOURNAL_INPUTS + channel, valid, window[W - 1 + t]);
            }
        }
    }
}

// The first three words of a chunk's row in `spans`. An unused fourth would get a register that others then wait for.
INLINE uint4 tokens_of(CONTEXT int chunk) {
    const uint2 extent = LDW2(spans, 12 * (p.chunks_at + chunk));
    return make_uint4(extent.x, extent.y, LDW(spans, 12 * (p.chunks_at + chunk) + 2), 0u);
}

// Starts to load the inputs of v in the chunk that has these `tokens`. `column` is the invocation's first in the head.
INLINE void fetch_window(CONTEXT uint4 tokens, int head, int column, INOUT uint4 window[WINDOW]) {
    EACH(i, WINDOW) {
        const int token = to_int(tokens.x) + clamp(OWN_TOKEN + i - (W - 1), -to_int(tokens.z), to_int(tokens.y) - 1);
        window[i] = x_quad_bits(PASS token, value_channel(PASS head, column < V ? column : 0), max(V - column, 1));
    }
}

INLINE void fetch_outer_weights(CONTEXT int unit, INOUT uint2 outer[OWN_TOKENS]) {
    EACH(t, RUN) outer[t] = LDW2(weights, OUTER_WEIGHTS(unit, OWN_TOKEN) + 2 * t);
}

INLINE void convolve_values(CONTEXT int chunk, uint4 tokens, int head, int column, uint4 window[WINDOW], INOUT float4 v[OWN_TOKENS]) {
    float4 inputs[WINDOW];
    EACH(i, WINDOW) inputs[i] = x_quad_of(window[i]);
    convolve_window(PASS p.chunks_at + chunk, tokens, value_channel(PASS head, column < V ? column : 0), V - column, inputs, v);
}

// Puts r's term in v into shared memory, and keeps the output's factor and its term in v.
INLINE void share_values(CONTEXT int column, float4 v[OWN_TOKENS], uint2 outer[OWN_TOKENS], float skip_weight,
                         INOUT float output_factors[OWN_TOKENS], INOUT float4 skipped[OWN_TOKENS]) {
    EACH(t, RUN) {
        const float4 value = first_of(v[t], V % COLUMNS == 0 ? 4 : V - column);
        if (OWNS_VALUES) staged[(FIRST_VALUE + OWN_TOKEN + t) * STAGED_PITCH + OWN_QUAD] = as_float(outer[t].x) * value;
        output_factors[t] = as_float(outer[t].y);
        if (HAS(skip)) skipped[t] = skip_weight * value;
    }
}

INLINE void gather_outputs(CONTEXT float output_factors[OWN_TOKENS], float4 skipped[OWN_TOKENS], INOUT float4 outputs[OWN_TOKENS]) {
    if (OWNS_VALUES) EACH(t, RUN) {
        const int at = (OWN_TOKEN + t) * STAGED_PITCH + OWN_QUAD;
        outputs[t] = PARTS > 1 ? staged[at] + staged[(PARTS - 1) * CHUNK * STAGED_PITCH + at] : staged[at];
        outputs[t] *= output_factors[t];
        if (HAS(skip)) outputs[t] += skipped[t];
    }
}

// For the chunk that starts at `first_token`, and has `count` tokens or CHUNK.
INLINE void store_outputs(CONTEXT int first_token, int count, int head, int column, float4 outputs[OWN_TOKENS]) {
    const int first = ((first_token + OWN_TOKEN) * p.heads + head) * V + column, width = V % COLUMNS == 0 ? 4 : V - column;
    EACH(t, RUN) ST_QUAD(result, first + t * p.heads * V, OWNS_VALUES && OWN_TOKEN + t < count ? width : 0, outputs[t]);
}
