// The part of S that a subgroup of delta_scan_matrix.cl holds: TILE columns of OWN_TILES tiles of rows, as s times a power of two.

#include "scan_tiles.h"
#include "../include/spans.h"
#include "state_source.h"

#define OWN_TILES (KP / TILE / PARTS)
#define FIRST_ROW (PART * OWN_TILES * TILE)
CONSTANT(OF_STATE, OWN_TILES * ELEMENTS)
CONSTANT(STATE_TILES, OWN_TILES)
#define EACH_OF_STATE EACH(d, OWN_TILES) EACH_ELEMENT
#define STATE_EXPONENT 13

// Of tokens i and the own rows d, in one block of `rows`.
#define ROW_TILE(block, i, d) (((block) * CHUNK + (i) * TILE) * KEY_PITCH + FIRST_ROW / 8 + (d) * TILE_QUADS)

// For a tile whose first column in the head is `column`.
#define IN_STATE ((KP == K || FIRST_ROW + d * TILE + matrix_column(e) < K) && (V % COLUMNS == 0 || column + matrix_row(e) < V))
#define STATE_AT (((span.row * p.heads + head) * K + FIRST_ROW + LANE_COLUMN) * V + column + LANE_ROW + ((d * TILE + ELEMENT_COLUMN(e)) * V + ELEMENT_ROW(e)))

// Returns the power.
INLINE float load_state(CONTEXT Span span, int head, int column, INOUT float s[OF_STATE]) {
    EACH_OF_STATE AT(s, d) = 0.0f;
    if (STARTS_FRESH(span) && !HAS(initial)) return 0.0f;
    if (HAS(initial) && STARTS_FRESH(span)) {
        EACH_OF_STATE AT(s, d) = LD(initial, IN_STATE ? STATE_AT : 0);
    } else {
        EACH_OF_STATE AT(s, d) = LD(state, IN_STATE ? STATE_AT : 0);
    }
    float size = 0.0f;
    EACH_OF_STATE {
        AT(s, d) = IN_STATE ? AT(s, d) : 0.0f;
        size = fmax(size, fabs(AT(s, d)));
    }
    // A span without tokens hands its state on exactly.
    const float2 scaling = subgroup_scaling(span.count > 0 ? size : to_float(1 << STATE_EXPONENT), STATE_EXPONENT);
    EACH_OF_STATE AT(s, d) *= scaling.x;
    return scaling.y;
}

INLINE void store_state(CONTEXT Span span, int head, int column, float s[OF_STATE], float power) {
    EACH_OF_STATE if (IN_STATE) ST(state, STATE_AT, AT(s, d) * power);
}

INLINE void add_query_products(CONTEXT MatrixA operand, int d, INOUT MatrixC sums[TOKEN_TILES]) {
    EACH(i, TILES) {
        MatrixB b;
        LOAD_B_T(b, rows, ROW_TILE(1 + BY_ROW, i, d), KEY_PITCH);
        sums[i] = matrix_mad(operand, b, sums[i]);
    }
}

// Makes operands of s, and multiplies them by k. With one part it multiplies them by q too, and so need not keep them.
INLINE void read_state(CONTEXT float s[OF_STATE], INOUT MatrixA operands[STATE_TILES], INOUT MatrixC by_key[TOKEN_TILES],
                       INOUT MatrixC by_query[TOKEN_TILES]) {
    EACH(i, TILES) by_key[i] = by_query[i] = matrix_fill(0.0f);
    EACH(d, OWN_TILES) {
        ROUND(AT(s, d), operands[d])
        if (DELTA != 0) EACH(block, 1 + BY_ROW) EACH(i, TILES) {
            MatrixB b;
            LOAD_B_T(b, rows, ROW_TILE(block, i, d), KEY_PITCH);
            by_key[i] = matrix_mad(operands[d], b, by_key[i]);
        }
        if (PARTS == 1) add_query_products(PASS operands[d], d, by_query);
    }
}

// Applies the chunk's decay: to s if each row has its own, and otherwise to the power. Returns the new power, and the
// largest size among the lane's elements of S.
INLINE float2 decay_state(CONTEXT INOUT float s[OF_STATE], float power) {
    const float decay = token_weights[CHUNK].x + token_weights[CHUNK].y;
    // Not 0, which would let the power fall without bound.
    float4 sizes = splat4((BY_ROW != 0 ? decay : 1.0f) / 16384.0f);
    EACH_OF_STATE {
        if (BY_ROW != 0) AT(s, d) *= PLACED_FLOAT(token_weights, CHUNK + 1 + FIRST_ROW / 4, LANE_COLUMN, d * TILE + ELEMENT_COLUMN(e));
        sizes = with_size(sizes, AT(s, d));
    }
    const float decayed_power = BY_ROW != 0 ? power : decay * power;
    return make2(decayed_power, max4(sizes) * decayed_power);
}

// The tiles of keys that are written into S. With BY_ROW their low halves follow. Two parts load them a phase early.
#define KEYS_TO_WRITE ((1 + BY_ROW) * TILES)
#define WRITE_TILE(n, d) ROW_TILE(3 * BY_ROW, n, d)
CONSTANT(EARLY_KEYS, PARTS > 1 ? OWN_TILES * KEYS_TO_WRITE : 1)

INLINE void load_early_keys(CONTEXT INOUT MatrixB keys[EARLY_KEYS]) {
    if (PARTS > 1) EACH(d, OWN_TILES) EACH(n, KEYS_TO_WRITE) LOAD_B(keys[d * KEYS_TO_WRITE + n], rows, WRITE_TILE(n, d), KEY_PITCH);
}

// s = kept s + the keys times what their tokens write
INLINE void write_state(CONTEXT INOUT float s[OF_STATE], float kept, MatrixA high[TOKEN_TILES], MatrixA low[TOKEN_TILES], MatrixB early_keys[EARLY_KEYS]) {
    EACH(d, OWN_TILES) {
        MatrixC sum = matrix_fill(0.0f);
        EACH(n, KEYS_TO_WRITE) {
            MatrixB b;
            if (PARTS > 1) b = early_keys[d * KEYS_TO_WRITE + n];
            else LOAD_B(b, rows, WRITE_TILE(n, d), KEY_PITCH);
            if (n < TILES) sum = split_mad(high[n % TILES], low[n % TILES], b, sum);
            else sum = matrix_mad(high[n % TILES], b, sum);
        }
        // Matrix units round their sums towards zero, so S itself is added outside them.
        EACH_ELEMENT AT(s, d) = fma(AT(s, d), kept, ELEMENT(sum, e));
    }
}
