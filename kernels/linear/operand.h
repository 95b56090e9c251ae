// What a product multiplies by its weights:  rms_norm(x) * norm_weight * f(gate),  where f is SiLU or,
// with SIGMOID, the sigmoid. The norm and the gate are optional.
//
// With HEADS = 1 the norm is over the row, and its factor can wait for the sums. Otherwise it is over
// each of HEADS runs of HEAD elements, which are reordered by INTERLEAVE as in rms_norm.cl. The shared
// array `head_squares` then has HEAD_PARTS sums for each.

#include "../include/activations.h"
#include "../include/quads.h"
#include "normed.h"

#define HEAD_PARTS 8

INLINE int source_head(int head) { return head % max(1, HEADS / INTERLEAVE) * INTERLEAVE + head / max(1, HEADS / INTERLEAVE); }
INLINE int source_of(int k) { return INTERLEAVE == 1 ? k : source_head(k / HEAD) * HEAD + k % HEAD; }

// Elements k to k + 3 of the row at `start`, and zeros past its end.
#define PLAIN_QUAD(start, k) LD_QUAD(x, (start) + source_of(k), p.depth - (k))

// All but the norm's factor, for those elements.
INLINE float4 weighted(CONTEXT float4 plain, int start, int k) {
    if (HAS(norm_weight)) plain *= LD_QUAD(norm_weight, HEADS > 1 ? k % HEAD : k, p.depth - k);
    if (!HAS(gate)) return plain;
    const float4 z = LD_QUAD(gate, start + source_of(k), p.depth - k);
    return plain * (SIGMOID != 0 ? logistic4(z) : silu4(z));
}

// The whole group makes the call.
INLINE void find_head_squares(CONTEXT int start) {
    if (HEADS == 1) return;
    for (int i = LOCAL_ID; i < HEADS * HEAD_PARTS; i += GROUP) {
        float2 totals = make2(0.0f, 0.0f);
        EACH(j, CEIL_DIV(HEAD, 4 * HEAD_PARTS)) {
            const int k = 4 * (j * HEAD_PARTS + i % HEAD_PARTS);
            totals += rms_squares(LD_QUAD(x, start + source_head(i / HEAD_PARTS) * HEAD + k, HEAD - k));
        }
        head_squares[i] = totals;
    }
    BARRIER();
}

INLINE float2 head_factors(CONTEXT int k) {
    if (HEADS == 1) return make2(1.0f, 1.0f);
    float2 totals = make2(0.0f, 0.0f);
    EACH(i, HEAD_PARTS) totals += head_squares[min(k / HEAD, HEADS - 1) * HEAD_PARTS + i];
    return rms_factors(totals.x, totals.y, HEAD, p.eps);
}
