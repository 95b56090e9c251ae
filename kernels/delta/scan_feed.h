// How the movers of delta_scan_matrix.cl bring in each chunk's rows, matrices and weights. They take the chunks in scratch
// order, from one span into the next, and hold the loads in registers until the chunk before has been read.

#include "scan_tiles.h"

#define ROW_ITEMS ((BY_ROW != 0 ? FADED_BLOCKS : 2) * CHUNK * KEY_QUADS)
#define MATRIX_ITEMS (SOLVED_TILES * TILE * TILE_QUADS)
#define WEIGHT_ITEMS (CHUNK + 1 + DECAY_QUADS)

// Where each thing waits in a mover's array `held`; the rows are at 0.
#define HELD_MATRICES ROUNDS(ROW_ITEMS)
#define HELD_WEIGHTS (HELD_MATRICES + ROUNDS(MATRIX_ITEMS))
CONSTANT(HELD, HELD_WEIGHTS + ROUNDS(WEIGHT_ITEMS))

// Where a chunk's `rows` start in `prepared`.
INLINE int rows_at(CONTEXT int chunk, int head, int key_head) {
    return 8 * ROW_ITEMS * (BY_ROW != 0 ? chunk * p.heads + head : chunk * p.key_heads + key_head);
}

INLINE void fetch_chunk(CONTEXT int chunk, int head, int key_head, INOUT uint4 held[HELD]) {
    const int unit = chunk * p.heads + head, first = rows_at(PASS chunk, head, key_head);
    EACH(n, ROUNDS(ROW_ITEMS)) held[n] = LOAD_ITEM(prepared, first, n, ROW_ITEMS);
    EACH(n, ROUNDS(MATRIX_ITEMS)) held[HELD_MATRICES + n] = LOAD_ITEM(solved, 8 * unit * MATRIX_ITEMS, n, MATRIX_ITEMS);
    EACH(n, ROUNDS(WEIGHT_ITEMS)) held[HELD_WEIGHTS + n] = LOAD_ITEM(weights, 4 * unit * WEIGHT_QUADS, n, WEIGHT_ITEMS);
}

INLINE void share_chunk(CONTEXT uint4 held[HELD]) {
    EACH(n, ROUNDS(ROW_ITEMS)) {
        if (HAS_ITEM(n, ROW_ITEMS)) rows[PLACE_OF_ITEM(n, KEY_QUADS, KEY_PITCH, 1)] = held[n];
    }
    EACH(n, ROUNDS(MATRIX_ITEMS)) {
        if (HAS_ITEM(n, MATRIX_ITEMS)) matrices[PLACE_OF_ITEM(n, TILE, 1, MATRIX_PITCH)] = held[HELD_MATRICES + n];
    }
    EACH(n, ROUNDS(WEIGHT_ITEMS)) {
        if (HAS_ITEM(n, WEIGHT_ITEMS)) token_weights[n * MOVERS + MOVER] = as_float4(held[HELD_WEIGHTS + n]);
    }
}
