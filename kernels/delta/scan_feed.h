// What the movers of delta_scan_matrix.cl do. They take the chunks in scratch order, from one
// span into the next, and hold each load in registers for about a chunk's time.
//
//   queries, keys  shared, [CHUNK, KEY_PITCH]           matrices  shared, [4, CHUNK j, TOKEN_PITCH]
//   values         shared, [CHUNK, VALUE_PITCH]         staged    shared, [PARTS, CHUNK, STAGED_PITCH]

#include "../include/matrix.h"
#include "../include/quads.h"
#include "../include/spans.h"

#define MOVERS (GROUP / PARTS)
#define MOVER (LOCAL_ID & (MOVERS - 1))
#define KEY_QUADS (KP / 8)
#define KEY_PITCH (KEY_QUADS + 1)
#define TOKEN_QUADS (CHUNK / 8)
#define TOKEN_PITCH (TOKEN_QUADS + 1)
#define VALUE_QUADS (COLUMNS / 8)
#define VALUE_PITCH (VALUE_QUADS + 1)
#define STAGED_PITCH (COLUMNS / 4 + 1)

#define KEY_ITEMS (CHUNK * KEY_QUADS)
#define MATRIX_ITEMS (4 * CHUNK * TOKEN_QUADS)
#define VALUE_ITEMS (CHUNK * VALUE_QUADS)
#define OUTPUT_ITEMS (CHUNK * COLUMNS / 4)
#define ROUNDS(items) CEIL_DIV(items, MOVERS)
// Gives its body the round `n` and this mover's item `i` in it.
#define EACH_ITEM(items) \
    UNROLL for (int n = 0, i = MOVER; n < ROUNDS(items); n++, i += MOVERS) if ((items) % MOVERS == 0 || i < (items))

// Where each kind of load waits in a mover's array `held`; q is at 0.
#define HELD_K ROUNDS(KEY_ITEMS)
#define HELD_V (2 * HELD_K)
#define HELD_WEIGHTS (HELD_V + ROUNDS(VALUE_ITEMS))
#define HELD_MATRICES (HELD_WEIGHTS + ROUNDS(CHUNK + 1))
#define HELD_FACTORS (HELD_MATRICES + ROUNDS(MATRIX_ITEMS))

struct Feed {
    int head, key_head, first_column;
    int chunk;               // the one whose matrices are held
    int first_token, count;  // of the chunk whose output is staged
};
CONSTANT(HELD, HELD_FACTORS + ROUNDS(OUTPUT_ITEMS))
#ifndef GLSL
typedef struct Feed Feed;
#endif

// Loads run past the end of the work, where they take the last chunk again.
INLINE int unit_of(CONTEXT Feed f, int chunk) { return min(chunk, p.last_chunk) * p.heads + f.head; }

INLINE void fetch_tokens(CONTEXT Feed f, int chunk, INOUT uint4 held[HELD]) {
    const int stride = 2 * p.key_heads * KP + p.heads * VP, first = min(chunk, p.last_chunk) * CHUNK * stride;
    const int query = first + f.key_head * KP;
    EACH_ITEM(KEY_ITEMS) {
        const int at = query + i / KEY_QUADS * stride + i % KEY_QUADS * 8;
        held[n] = LDW4(prepared, at);
        held[HELD_K + n] = LDW4(prepared, at + p.key_heads * KP);
    }
    EACH_ITEM(VALUE_ITEMS) {
        const int column = min(f.first_column + i % VALUE_QUADS * 8, VP - 8);
        held[HELD_V + n] = LDW4(prepared, first + i / VALUE_QUADS * stride + 2 * p.key_heads * KP + f.head * VP + column);
    }
    EACH(n, ROUNDS(CHUNK + 1)) {
        held[HELD_WEIGHTS + n] = LDW4(weights, 4 * (unit_of(PASS f, chunk) * (CHUNK + 1) + min(n * MOVERS + MOVER, CHUNK)));
    }
}

INLINE void fetch_matrices(CONTEXT Feed f, INOUT uint4 held[HELD]) {
    EACH_ITEM(MATRIX_ITEMS) held[HELD_MATRICES + n] = LDW4(solved, 8 * (unit_of(PASS f, f.chunk) * MATRIX_ITEMS + i));
}

INLINE void store_outputs(CONTEXT Feed f, uint4 held[HELD]) {
    EACH_ITEM(OUTPUT_ITEMS) {
        const int token = i / (COLUMNS / 4), quad = i % (COLUMNS / 4), column = f.first_column + 4 * quad;
        float4 sum = staged[token * STAGED_PITCH + quad];
        if (PARTS > 1) sum += staged[(CHUNK + token) * STAGED_PITCH + quad];
        ST_QUAD(result, ((f.first_token + token) * p.heads + f.head) * V + column, token < f.count ? V - column : 0,
                as_float(held[HELD_FACTORS + n].x) * sum);
    }
}

// The first phase of the chunk that starts at `first_token` and has `count` tokens or CHUNK.
INLINE Feed feed_matrices(CONTEXT Feed f, int first_token, int count, INOUT uint4 held[HELD]) {
    EACH_ITEM(MATRIX_ITEMS) {
        const int row = i / (CHUNK * TOKEN_QUADS) * CHUNK + i % CHUNK;
        matrices[row * TOKEN_PITCH + i / CHUNK % TOKEN_QUADS] = held[HELD_MATRICES + n];
    }
    store_outputs(PASS f, held);
    EACH_ITEM(OUTPUT_ITEMS) {
        held[HELD_FACTORS + n].x = LDW(output_factors, unit_of(PASS f, f.chunk) * CHUNK + i / (COLUMNS / 4));
    }
    f.first_token = first_token;
    f.count = count;
    f.chunk++;
    fetch_matrices(PASS f, held);
    if (PARTS == 1) fetch_tokens(PASS f, f.chunk, held);
    return f;
}

// The second phase.
INLINE void feed_tokens(CONTEXT Feed f, INOUT uint4 held[HELD]) {
    EACH_ITEM(KEY_ITEMS) {
        queries[i / KEY_QUADS * KEY_PITCH + i % KEY_QUADS] = held[n];
        keys[i / KEY_QUADS * KEY_PITCH + i % KEY_QUADS] = held[HELD_K + n];
    }
    EACH_ITEM(VALUE_ITEMS) values[i / VALUE_QUADS * VALUE_PITCH + i % VALUE_QUADS] = held[HELD_V + n];
    EACH_ITEM(CHUNK + 1) token_weights[i] = as_float4(held[HELD_WEIGHTS + n]);
    if (PARTS > 1) fetch_tokens(PASS f, f.chunk + 1, held);
}

// Gets ready for the first phase of f.chunk. A barrier must follow.
INLINE void start_feed(CONTEXT Feed f, INOUT uint4 held[HELD]) {
    fetch_tokens(PASS f, f.chunk, held);
    fetch_matrices(PASS f, held);
    feed_tokens(PASS f, held);
}
