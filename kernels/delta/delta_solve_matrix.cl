// Every chunk's triangular system at once (solved.h), with k k^T and q k^T on matrix units.
// `prepared` is float16 (delta_prepare.cl). A work-group owns one key head of one chunk.

#include "../include/matrix.h"
#include "solve_slices.h"

#define SLICES CEIL_DIV(KP, 8 * SLICE_QUADS)
#define TILES (CHUNK / TILE)  // 1 or 2

// The first subgroup multiplies k with k, and the second q with k. A lone one does both.
#define OWN_PRODUCTS (GROUP == SUBGROUP ? 2 : 1)
#define PRODUCT(n) (GROUP == SUBGROUP ? (n) : SUBGROUP_ID & 1)
#define MULTIPLIES (GROUP <= 2 * SUBGROUP || SUBGROUP_ID < 2)
#define SUMS(n, i, j) sums[((n) * TILES + (i)) * TILES + (j)]
#define EACH_TILE EACH(n, OWN_PRODUCTS) EACH(i, TILES) EACH(j, TILES) if (j <= i)

KERNEL {
    uint4 loaded[SLICES * SLICE_LOADS];
    EACH(slice, SLICES) EACH(n, SLICE_LOADS) {
        const int column = min(8 * (slice * SLICE_QUADS + LOCAL_ID % SLICE_QUADS), KP - 8);
        loaded[slice * SLICE_LOADS + n] = LDW4(prepared, slice_row(PASS n) + column);
    }
    const Span span = load_span(PASS OWN_CHUNK);
    const Token token = load_token(PASS span);
    if (span.left == 0) return;

    MatrixC sums[OWN_PRODUCTS * TILES * TILES];
    EACH_TILE SUMS(n, i, j) = matrix_fill(0.0f);
    EACH(slice, SLICES) {
        STAGE_SLICE(loaded, slice)
        if (MULTIPLIES) EACH(d, SLICE_QUADS / TILE_QUADS) if (8 * slice * SLICE_QUADS + d * TILE < KP) {
            MatrixA a;
            MatrixB b[TILES];
            EACH(j, TILES) LOAD_B_T(b[j], stage, j * TILE * PITCH + d * TILE_QUADS, PITCH);
            EACH(n, OWN_PRODUCTS) EACH(i, TILES) {
                LOAD_A(a, stage, (PRODUCT(n) * CHUNK + i * TILE) * PITCH + d * TILE_QUADS, PITCH);
                EACH(j, TILES) if (j <= i) SUMS(n, i, j) = matrix_mad(a, b[j], SUMS(n, i, j));
            }
        }
    }
    BARRIER();
    if (MULTIPLIES) EACH_TILE EACH_ELEMENT {
        const int row = matrix_row(e), column = matrix_column(e);
        const uint bits = as_uint(ELEMENT(SUMS(n, i, j), e));
        if (TILES > 1) BLOCK_WORD(3 * PRODUCT(n) + i + j, row, column) = bits;
        else if (column / PAIRS <= row / PAIRS) BLOCK_WORD(3 * PRODUCT(n) + row / PAIRS + column / PAIRS, row % PAIRS, column % PAIRS) = bits;
    }
    solve_heads(PASS span, token);
}
