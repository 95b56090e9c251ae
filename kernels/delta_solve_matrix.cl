// Every chunk's triangular system at once (include/solve.h), with k k^T and q k^T on matrix units.
// `prepared` is float16 (delta_prepare.cl). A work-group owns one key head of one chunk.

#include "include/matrix.h"
#include "include/solve.h"

#define KEY_QUADS (KP / 8)
#define PITCH (KEY_QUADS + 1)
#define TILES (CHUNK / TILE)

KERNEL {
    const int key_head = GROUP_ID % p.key_heads, stride = 2 * p.key_heads * KP + p.heads * VP;
    const Span span = load_span(PASS GROUP_ID / p.key_heads);
    // rows = | k | q |, each [CHUNK, PITCH]
    UNROLL for (int n = 0; n < CEIL_DIV(2 * CHUNK * KEY_QUADS, GROUP); n++) {
        const int i = n * GROUP + LOCAL_ID, row = i / KEY_QUADS, head = row < CHUNK ? p.key_heads + key_head : key_head;
        const int at = (span.chunk * CHUNK + row % CHUNK) * stride + head * KP + i % KEY_QUADS * 8;
        if (row < 2 * CHUNK) rows[row * PITCH + i % KEY_QUADS] = LDW4(prepared, at);
    }
    BARRIER();
    for (int job = SUBGROUP_ID; job < 2 * TILES * TILES; job += GROUP / SUBGROUP) {
        const int down = job / TILES, across = job % TILES;
        MatrixC sum = matrix_fill(0.0f);
        if (across <= down % TILES) {
            UNROLL for (int d = 0; d < KP / TILE; d++) {
                MatrixA a;
                MatrixB b;
                LOAD_A(a, rows, down * TILE * PITCH + d * TILE_QUADS, PITCH);
                LOAD_B_T(b, rows, across * TILE * PITCH + d * TILE_QUADS, PITCH);
                sum = matrix_mad(a, b, sum);
            }
        }
        UNROLL for (int e = 0; e < ELEMENTS; e++) {
            gram[(down * TILE + matrix_row(e)) * CHUNK + across * TILE + matrix_column(e)] = ELEMENT(sum, e);
        }
    }
    solve_heads(PASS span, key_head);
}
