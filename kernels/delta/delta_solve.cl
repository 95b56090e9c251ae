// Every chunk's triangular system at once (solved.h), from `prepared` (delta_prepare.cl).
// A work-group owns one key head of one chunk, so its products serve several value heads.

#include "solve_slices.h"

#define SLICES CEIL_DIV(K, 4 * SLICE_QUADS)
#define JOBS CEIL_DIV(PAIRS * PAIRS, GROUP)
// Job n of an invocation is tokens i and i + PAIRS against j and j + PAIRS; one of the four has j > i.
#define EACH_JOB                                                                       \
    UNROLL for (int n = 0, job = LOCAL_ID; n < JOBS; n++, job += GROUP) if (job < PAIRS * PAIRS)
#define JOB_I (job / (2 * PAIRS) * 2 + (job & 1))
#define JOB_J (job / 2 % PAIRS)
#define STAGED(row, d) as_float4(stage[(row) * PITCH + (d)])

KERNEL {
    uint4 loaded[SLICES * SLICE_LOADS];
    EACH(slice, SLICES) EACH(n, SLICE_LOADS) {
        const int column = 4 * (slice * SLICE_QUADS + LOCAL_ID % SLICE_QUADS);
        loaded[slice * SLICE_LOADS + n] = as_uint4(LD_QUAD(prepared, slice_row(PASS n) + column, K - column));
    }
    const Span span = load_span(PASS OWN_CHUNK);
    const Token token = load_token(PASS span);
    if (span.left == 0) return;

    float4 sums[6 * JOBS];
    EACH(n, 6 * JOBS) sums[n] = splat4(0.0f);
    EACH(slice, SLICES) {
        STAGE_SLICE(loaded, slice)
        EACH_JOB EACH(d, SLICE_QUADS) EACH(which, 2) {
            const float4 first = STAGED(which * CHUNK + JOB_I, d), second = STAGED(which * CHUNK + JOB_I + PAIRS, d);
            const int at = 6 * n + 3 * which;
            sums[at] = fma(first, STAGED(JOB_J, d), sums[at]);
            sums[at + 1] = fma(second, STAGED(JOB_J, d), sums[at + 1]);
            sums[at + 2] = fma(second, STAGED(JOB_J + PAIRS, d), sums[at + 2]);
        }
    }
    BARRIER();
    EACH_JOB EACH(m, 6) {
        BLOCK_WORD(m, JOB_I, JOB_J) = as_uint(sum4(sums[6 * n + m]));
    }
    solve_heads(PASS span, token);
}
