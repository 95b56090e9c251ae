// Adds up `partial` (chunks.h) over the value heads that share a key head, and takes it back through the L2 norm.
// A team owns one token of one key head.

#include "../include/team.h"
#include "chunks.h"

#define STEPS CEIL_DIV(KP, TEAM * SLICE)
#define EACH_OWN_SLICE(n, d) UNROLL for (int n = 0, d = TEAM_LANE * SLICE; n < STEPS; n++, d += TEAM * SLICE) if (d < KP)

KERNEL {
    const int row = GLOBAL_ID / TEAM, t = row % CHUNK, key_unit = row / CHUNK;
    const Span span = load_span(PASS key_unit / p.key_heads);
    const int start = TOKEN_KEY_HEAD(span, t, key_unit) * K;
    ASK_AHEAD(d_q, start + 4 * p.all_key_heads * K, K);
    ASK_AHEAD(d_k, start + 4 * p.all_key_heads * K, K);

    Slice sums[2 * STEPS], along[2];
    EACH(which, 2) {
        along[which] = splat(0.0f);
        EACH_OWN_SLICE(n, d) {
            Slice sum = splat(0.0f);
            for (int i = 0; i < p.sharing; i++) sum += LD_SCRATCH(partial, PARTIAL_AT(key_unit * p.sharing + i, which, t) + d);
            sums[which * STEPS + n] = sum;
            if (NORM != 0) along[which] += sum * LD_SCRATCH(rows, ROW_AT(key_unit, which, t) + d);
        }
    }
    // The norm takes away the part of a gradient that lies along its row.
    const float2 parts = team_sum(make2(sum_of(along[0]), sum_of(along[1])));
    const float4 norms = LD4(factors, 4 * row);
    EACH_OWN_SLICE(n, d) {
        Slice of_query = sums[n], of_key = sums[STEPS + n];
        if (NORM != 0) {
            of_query = (of_query - parts.x * LD_SCRATCH(rows, ROW_AT(key_unit, 0, t) + d)) * norms.x * norms.y;
            of_key = (of_key - parts.y * LD_SCRATCH(rows, ROW_AT(key_unit, 1, t) + d)) * norms.z * norms.w;
        }
        ST_SLICE(d_q, start + d, VALID_IN(span, t, K, d), of_query);
        ST_SLICE(d_k, start + d, VALID_IN(span, t, K, d), of_key);
    }
}
