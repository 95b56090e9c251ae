// Every chunk's triangular system at once (solved.h), with k k^T and q k^T on matrix units.
// `prepared` is float16 (delta_prepare.cl). A work-group owns one key head of one chunk.

#include "../include/matrix.h"
#include "solve_slices.h"

#define SLICES CEIL_DIV(KP, 8 * SLICE_QUADS)
#define TILES (CHUNK / TILE)  // 1 or 2

KERNEL {
    uint4 loaded[SLICES * SLICE_LOADS];
    EACH(slice, SLICES) EACH(n, SLICE_LOADS) {
        const int column = min(8 * (slice * SLICE_QUADS + LOCAL_ID % SLICE_QUADS), KP - 8);
        loaded[slice * SLICE_LOADS + n] = LDW4(prepared, slice_row(PASS n) + column);
    }
    const Span span = load_span(PASS OWN_CHUNK);
    const Token token = load_token(PASS span);
    if (span.left == 0) return;

    // The first subgroup multiplies k with k, and the second q with k.
    const int first_row = (SUBGROUP_ID & 1) * CHUNK;
    MatrixC sums[TILES * TILES];
    EACH(n, TILES * TILES) sums[n] = matrix_fill(0.0f);
    EACH(slice, SLICES) {
        STAGE_SLICE(loaded, slice)
        if (GROUP == 2 * SUBGROUP || SUBGROUP_ID < 2) EACH(d, SLICE_QUADS / TILE_QUADS) if (8 * slice * SLICE_QUADS + d * TILE < KP) {
            MatrixA a;
            MatrixB b[TILES];
            EACH(i, TILES) {
                LOAD_A(a, stage, (first_row + i * TILE) * PITCH + d * TILE_QUADS, PITCH);
                LOAD_B_T(b[i], stage, i * TILE * PITCH + d * TILE_QUADS, PITCH);
                EACH(j, TILES) if (j <= i) sums[i * TILES + j] = matrix_mad(a, b[j], sums[i * TILES + j]);
            }
        }
    }
    BARRIER();
    if (SUBGROUP_ID < 2) EACH(n, TILES * TILES) EACH(e, ELEMENTS) {
        const int i = n / TILES * TILE + matrix_row(e), j = n % TILES * TILE + matrix_column(e);
        if (n % TILES <= n / TILES && (TILES > 1 || j / PAIRS <= i / PAIRS)) {
            const int block = 3 * SUBGROUP_ID + (TILES > 1 ? n / TILES + n % TILES : i / PAIRS + j / PAIRS);
            BLOCK_WORD(block, TILES > 1 ? matrix_row(e) : i % PAIRS, TILES > 1 ? matrix_column(e) : j % PAIRS) = as_uint(ELEMENT(sums[n], e));
        }
    }
    solve_heads(PASS span, token);
}
