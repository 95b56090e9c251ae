// Writes `rows`, `factors` and `decays` (chunks.h). A team owns one token of one key head.

#include "../include/team.h"
#include "chunks.h"

#define EACH_OWN_SLICE(d) for (int d = TEAM_LANE * SLICE; d < KP; d += TEAM * SLICE)
#define INPUT(which, d) ((which) == 0 ? LD_SLICE(q, start + (d), VALID_IN(span, t, K, d)) : LD_SLICE(k, start + (d), VALID_IN(span, t, K, d)))

KERNEL {
    const int row = GLOBAL_ID / TEAM, t = row % CHUNK, key_unit = row / CHUNK;
    const Span span = load_span(PASS key_unit / p.key_heads);
    const int start = TOKEN_KEY_HEAD(span, t, key_unit) * K;
    ASK_AHEAD(q, start + 4 * p.all_key_heads * K, K);
    ASK_AHEAD(k, start + 4 * p.all_key_heads * K, K);

    for (int unit = key_unit * p.sharing; unit < (key_unit + 1) * p.sharing; unit++) {
        if (BY_ROW != 0) {
            EACH_OWN_SLICE(d) {
                const Slice gates = LD_SLICE(g, TOKEN_HEAD(span, t, unit) * K + d, VALID_IN(span, t, K, d));
                ST_SCRATCH(decays, (unit * CHUNK + t) * KP + d, exp_of(gates));
            }
        } else if (TEAM_LANE == 0) {
            ST(decays, unit * CHUNK + t, HAS(g) && t < span.count ? gate_exp(LD(g, TOKEN_HEAD(span, t, unit))) : 1.0f);
        }
    }

    float2 norms[2];
    EACH(which, 2) {
        Slice squares = splat(0.0f), shrunk_squares = splat(0.0f);
        if (NORM != 0) EACH_OWN_SLICE(d) {
            // As in rms_squares, small values would be slow subnormals.
            const Slice x = INPUT(which, d), shrunk = (x * x > 1e12f ? x : splat(1e6f)) * RMS_SHRINK;
            squares += x * x;
            shrunk_squares += shrunk * shrunk;
        }
        const float2 sums = team_sum(make2(sum_of(squares), sum_of(shrunk_squares)));
        norms[which] = NORM != 0 ? norm_factors(sums.x, sums.y) : make2(1.0f, 1.0f);
    }
    EACH(which, 2) EACH_OWN_SLICE(d) ST_SCRATCH(rows, ROW_AT(key_unit, which, t) + d, INPUT(which, d) * norms[which].x * norms[which].y);
    if (TEAM_LANE == 0) ST4(factors, 4 * row, make4(norms[0].x, norms[0].y, norms[1].x, norms[1].y));
}
