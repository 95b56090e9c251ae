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

// A quad whose magnitudes add up to more than this is shrunk before it is squared.
#define LARGE 1e17f

// The factors of a token's norm, given its sums from `partial`, where each quad has its squares and magnitudes.
INLINE float2 token_factors(CONTEXT int token, float2 sums) {
    if (!(sums.y > LARGE)) return make2(1.0f, rsqrt(sums.x + NORM_EPSILON));
    float squares = 0.0f;
    NO_UNROLL for (int l = 0; l < LANES; l++) {
        const float2 own = partial[token * (LANES + 1) + l];
        const float size = sqrt(own.x) * (own.y > LARGE ? 1.0f : RMS_SHRINK);
        squares += size * size;
    }
    return make2(RMS_SHRINK, rsqrt(squares));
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

    UNROLL for (int t = 0; t < RUN; t++) {
        if (HAS(factors)) y[t] = half_precision4(y[t]);
        const float size = sum4(fabs(y[t]));
        const float4 fitting = y[t] * (size > LARGE ? RMS_SHRINK : 1.0f);
        partial[(start + t) * (LANES + 1) + lane] = make2(dot(fitting, fitting), size);
    }
    BARRIER();
    if (LOCAL_ID < CHUNK) {
        float2 sums = make2(0.0f, 0.0f);
        UNROLL for (int l = 0; l < LANES; l++) sums += partial[LOCAL_ID * (LANES + 1) + l];
        float2 multiplier = normalised ? token_factors(PASS LOCAL_ID, sums) : make2(1.0f, 1.0f);
        if (HAS(factors)) {
            const float2 scaling = power_scaling(sums.y, 2);
            // An infinite row would get a huge factor, beside which the chunk's other tokens vanish.
            ST(factors, GROUP_ID * CHUNK + LOCAL_ID, is_finite(sums.x) ? scaling.y * multiplier.x * multiplier.y : NOT_A_NUMBER);
            multiplier = make2(1.0f, scaling.x);
        }
        multipliers[LOCAL_ID] = multiplier;
    }
    BARRIER();

    const int stride = HAS(factors) ? KP : 2 * p.key_heads * KP + p.heads * VP, room = (is_key ? KP : VP) - 4 * lane;
    const int in_chunk = head < p.key_heads ? 2 * head + 1 : 2 * (head - p.key_heads);
    const int block = HAS(factors) ? (span.chunk * all_heads + in_chunk) * CHUNK * KP
                                   : span.chunk * CHUNK * stride + key_heads_before * KP + value_heads_before * VP;
    const int first = block + start * stride + 4 * lane;
    EACH(t, RUN) {
        const float2 multiplier = multipliers[start + t];
        y[t] = (HAS(factors) ? y[t] : y[t] * multiplier.x) * multiplier.y;
        ST_QUAD(prepared, first + t * stride, room, y[t]);
    }

    if (HAS(journal) && valid > 0) EACH(t, RUN) if (start + t < span.count) {
        const int entry = later_entry(PASS span, 0, start + t), channel = first_channel + 4 * lane;
        if (is_key && head >= p.key_heads) ST_QUAD(journal, entry + channel - p.key_heads * K, valid, y[t]);
        if (HAS(conv_weight)) ST_QUAD(journal, entry + JOURNAL_INPUTS + channel, valid, x_quad(PASS span.first + start + t, channel, valid));
    }
    move_conv_state(PASS span, first_channel, is_key ? K : V, LOCAL_ID, GROUP);
}
