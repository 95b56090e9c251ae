// How the movers of delta_scan_matrix.cl get v: a mover owns four columns of RUN tokens, which it reads
// from x and convolves. So v never passes through scratch. Without conv_weight, x is v itself.
//
//   taps  shared, [W + 1, COLUMNS / 4]: the group's weights, oldest first, and then its biases

#include "../conv/conv_move.h"
#include "../conv/conv_run.h"
#include "../include/gates.h"
#include "../include/journal.h"

#define QUADS (COLUMNS / 4)
CONSTANT(WINDOW, W - 1 + RUN)
#define OWN_QUAD (MOVER % QUADS)
#define OWN_TOKEN (MOVER / QUADS * RUN % CHUNK)
#define OWNS_VALUES (MOVER * RUN < CHUNK * QUADS)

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
INLINE void convolve_window(CONTEXT int chunk, uint4 tokens, int channel, int valid, float4 inputs[WINDOW], INOUT float4 v[RUN]) {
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
