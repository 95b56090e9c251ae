// q, k, v = silu(conv(x)) with q and k normalised, in one pass; without conv_weight, x is q and
// k and v are given.
//
//   prepared [chunks, CHUNK, | q [Hk, KP] | k [Hk, KP] | v [Hv, VP] |], zero beyond K, V and a chunk's end
//   factors  [chunks, 2 Hk, CHUNK], only for matrix units
//   next_state, if given, gets the new convolution state from each sequence's last chunk
//   journal, if given, gets k and the convolution's inputs
//
// With `factors`, prepared is float16 and [chunks, Hk, k or q, CHUNK, KP]. Each head's row is brought near 1 by a
// power of two, and its factor gives the true size. The norm is that of the rounded row, so keys stay exactly unit.
// VP is then 0, since the scan takes v from x itself.
//
// A work-group owns one head of one chunk; an invocation, four channels of RUN tokens.

#include "../conv/conv_move.h"
#include "../conv/conv_run.h"
#include "../include/gates.h"
#include "../include/journal.h"
#include "../include/scaling.h"
#include "row_quads.h"

#define OWN_TOKEN(t) (span.first + min(start + (t), span.count - 1))

// Adds up what a token's invocations have put in `partial`.
INLINE float token_sum(CONTEXT int token) {
    float sum = 0.0f;
    EACH(l, LANES) sum += partial[token * (LANES + 1) + l];
    return sum;
}

// What brings a row to unit length, given its squares after `scaling`. Neither form overflows.
INLINE float to_unit_length(float squares, float2 scaling) {
    if (scaling.y < 1.0f) return scaling.y * rsqrt(squares * scaling.y * scaling.y + NORM_EPSILON);
    return rsqrt(squares + NORM_EPSILON * scaling.x * scaling.x);
}

KERNEL {
    const int all_heads = 2 * p.key_heads + (VP > 0 ? p.heads : 0), head = GROUP_ID % all_heads;
    const Span span = load_span(PASS GROUP_ID / all_heads);
    if (span.left == 0) return;
    const int lane = LOCAL_ID % LANES, start = LOCAL_ID / LANES * RUN;
    const int key_heads_before = min(head, 2 * p.key_heads), value_heads_before = head - key_heads_before;
    const bool is_key = VP == 0 || head < 2 * p.key_heads, normalised = is_key && NORM != 0;
    const int first_channel = key_heads_before * K + value_heads_before * V, valid = (is_key ? K : V) - 4 * lane;

    float4 y[RUN];
    if (HAS(conv_weight)) {
        convolve_run(PASS span, start, first_channel + (valid > 0 ? 4 * lane : 0), max(valid, 1), y);
        EACH(t, RUN) y[t] = silu4(y[t]);
    } else if (head < p.key_heads) {
        EACH(t, RUN) y[t] = LD_IN_ROW(x, (OWN_TOKEN(t) * p.key_heads + head) * K, 4 * lane, K);
    } else if (is_key) {
        EACH(t, RUN) y[t] = LD_IN_ROW(k, (OWN_TOKEN(t) * p.key_heads + head - p.key_heads) * K, 4 * lane, K);
    } else {
        EACH(t, RUN) y[t] = LD_IN_ROW(v, (OWN_TOKEN(t) * p.heads + value_heads_before) * V, 4 * lane, V);
    }
    if (start + RUN > span.count || valid < 4) EACH(t, RUN) y[t] = first_of(y[t], start + t < span.count ? valid : 0);

    // The rows are scaled first and squared then, so that neither a large nor a small one leaves float32's range.
    const int own_partial = start * (LANES + 1) + lane;
    EACH(t, RUN) {
        if (HAS(factors)) y[t] = half_precision4(y[t]);
        partial[own_partial + t * (LANES + 1)] = sum4(fabs(y[t]));
    }
    BARRIER();
    float2 scaling = make2(1.0f, 1.0f);
    if (LOCAL_ID < CHUNK) {
        if (HAS(factors) || normalised) scaling = power_scaling(token_sum(PASS LOCAL_ID), 2);
        multipliers[LOCAL_ID] = scaling.x;
    }
    BARRIER();
    EACH(t, RUN) y[t] *= multipliers[start + t];
    EACH(t, RUN) partial[own_partial + t * (LANES + 1)] = dot(y[t], y[t]);
    BARRIER();
    if (LOCAL_ID < CHUNK) {
        const float squares = token_sum(PASS LOCAL_ID), factor = normalised ? to_unit_length(squares, scaling) : scaling.y;
        // An infinite row would get a huge factor, beside which the chunk's other tokens vanish.
        if (HAS(factors)) ST(factors, GROUP_ID * CHUNK + LOCAL_ID, is_finite(squares) ? factor : NOT_A_NUMBER);
        else multipliers[LOCAL_ID] = factor;
    }
    if (!HAS(factors)) {
        BARRIER();
        EACH(t, RUN) y[t] *= multipliers[start + t];
    }

    const int stride = HAS(factors) ? KP : 2 * p.key_heads * KP + p.heads * VP, room = (is_key ? KP : VP) - 4 * lane;
    const int in_chunk = head < p.key_heads ? 2 * head + 1 : 2 * (head - p.key_heads);
    const int block = HAS(factors) ? (span.chunk * all_heads + in_chunk) * CHUNK * KP
                                   : span.chunk * CHUNK * stride + key_heads_before * KP + value_heads_before * VP;
    const int first = block + start * stride + 4 * lane;
    EACH(t, RUN) ST_QUAD(prepared, first + t * stride, room, y[t]);

    if (HAS(journal) && valid > 0) EACH(t, RUN) if (start + t < span.count) {
        const int entry = later_entry(PASS span, 0, start + t), channel = first_channel + 4 * lane;
        if (is_key && head >= p.key_heads) ST_QUAD(journal, entry + channel - p.key_heads * K, valid, y[t]);
        if (HAS(conv_weight)) ST_QUAD(journal, entry + JOURNAL_INPUTS + channel, valid, x_quad(PASS span.first + start + t, channel, valid));
    }
    move_conv_state(PASS span, first_channel, is_key ? K : V, LOCAL_ID, GROUP);
}
