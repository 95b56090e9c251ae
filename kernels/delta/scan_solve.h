// How a subgroup of delta_scan_matrix.cl gets from k S and q S to what a chunk's tokens write, and to their outputs.
//
// A weight of 0 does not cancel NaN, so an r that is not finite would reach the chunk's earlier tokens. It is
// cleared before the products, and its column is marked as NaN after them, from that token on.

#include "../include/journal.h"
#include "scan_tiles.h"

CONSTANT(OF_TILE, ELEMENTS)

// A running sum of sizes in four chains, which bounds their maximum and keeps NaN.
INLINE float4 plus_size(float4 sizes, float x) { return make4(sizes.y, sizes.z, sizes.w, sizes.x + fabs(x)); }

// Clears what is not finite in r, and returns the largest size of the rest. `spoilt` gets, at each column's
// ROW_SLOT, the number of tokens from the first such to the chunk's end.
INLINE float clear_spoilt(INOUT float r[OF_CHUNK], INOUT float spoilt[OF_TILE]) {
    float size = 0.0f;
    EACH_OF_CHUNK {
        const float from_here = is_finite(AT(r, i)) ? 0.0f : to_float(CHUNK - TOKEN);
        spoilt[ROW_SLOT(e)] = fmax(spoilt[ROW_SLOT(e)], from_here);
        AT(r, i) = is_finite(AT(r, i)) ? AT(r, i) : 0.0f;
        size = fmax(size, fabs(AT(r, i)));
    }
    EACH_ELEMENT spoilt[e] = ROW_SLOT(e) == e ? row_max(spoilt[e]) : 0.0f;
    return size;
}

// x, or NaN if the column of element e is spoilt by that token of the chunk.
#define MARKED(x, token) (to_float(CHUNK - (token)) <= spoilt[ROW_SLOT(e)] ? NOT_A_NUMBER : (x))

#define EXCHANGES (PARTS > 1 && DELTA != 0)

// The subgroup's share of r. Of two that add theirs, each brings the values of one tile. Also gives the factors of q S.
INLINE void start_residuals(CONTEXT MatrixC by_key[TOKEN_TILES], float power, INOUT float r[OF_CHUNK], INOUT float query_factors[OF_CHUNK]) {
    EACH_OF_CHUNK {
        AT(query_factors, i) = DECAY_UNTIL * power;
        const float value = EXCHANGES ? STAGED(FIRST_VALUE + PART % TILES * TILE, 0) : STAGED(FIRST_VALUE, i);
        AT(r, i) = !EXCHANGES || i == PART ? value : 0.0f;
        if (DELTA != 0) AT(r, i) = fma(READ_WEIGHT * power, ELEMENT(by_key[i], e), AT(r, i));
    }
    if (EXCHANGES) EACH(n, CEIL_DIV(OF_CHUNK, 4)) {
        exchange[n * COMPUTERS + LOCAL_ID] = make4(r[4 * n], r[(4 * n + 1) % OF_CHUNK], r[(4 * n + 2) % OF_CHUNK], r[(4 * n + 3) % OF_CHUNK]);
    }
}

// Adds the other share to r, and divides it by the power of two that it returns. A spoilt token's
// factor of q S becomes NaN, which marks its output.
INLINE float complete_residuals(CONTEXT INOUT float r[OF_CHUNK], INOUT float query_factors[OF_CHUNK], INOUT float spoilt[OF_TILE]) {
    float4 sizes = splat4(0.0f);
    EACH(n, OF_CHUNK) {
        if (EXCHANGES) r[n] += part4(exchange[n / 4 * COMPUTERS + (LOCAL_ID ^ SUBGROUP)], n % 4);
        sizes = plus_size(sizes, r[n]);
    }
    float size = as_float(subgroup_largest(as_uint(sum4(sizes))));
    EACH_ELEMENT spoilt[e] = 0.0f;
    if (!is_finite(size)) {
        size = largest_of(clear_spoilt(r, spoilt));
        EACH_OF_CHUNK AT(query_factors, i) = MARKED(AT(query_factors, i), TOKEN);
    }
    const float2 scaling = power_scaling(size, 9);
    EACH_OF_CHUNK AT(r, i) *= scaling.x;
    return scaling.y;
}

// The largest of these over the lanes bounds what the chunk adds to S, since keys are below 8.
INLINE float bound_of_writes(CONTEXT float r[OF_CHUNK], float power) {
    float4 sizes = splat4(0.0f);
    EACH_OF_CHUNK sizes = make4(sizes.y, sizes.z, sizes.w, fma(fabs(AT(r, i)), REACH, sizes.x));
    return sum4(sizes) * power * to_float(8 * ROW_LANES);
}

// u = M r
INLINE void solve(CONTEXT float r[OF_CHUNK], MatrixA high[TOKEN_TILES], MatrixA low[TOKEN_TILES], INOUT float u[OF_CHUNK]) {
    EACH(i, TILES) {
        MatrixC sum = matrix_fill(0.0f);
        if (DELTA != 0) EACH(j, TILES) if (j <= i) {
            MatrixB b;
            LOAD_B(b, matrices, TILE_OF(2, j, i) * TILE_QUADS, MATRIX_PITCH);
            sum = matrix_mad(high[j], b, sum);
            LOAD_B(b, matrices, TILE_OF(1, j, i) * TILE_QUADS, MATRIX_PITCH);
            sum = split_mad(high[j], low[j], b, sum);
        }
        EACH_ELEMENT AT(u, i) = DELTA != 0 ? ELEMENT(sum, e) : AT(r, i);
    }
}

// Stages the terms in q S and O r. Subgroups that share columns each take an equal share of O r.
INLINE void stage_outputs(CONTEXT MatrixA high[TOKEN_TILES], MatrixA low[TOKEN_TILES], float power, MatrixC by_query[TOKEN_TILES],
                          float query_factors[OF_CHUNK]) {
    EACH(i, TILES) {
        MatrixC sum = matrix_fill(0.0f);
        EACH(j, TILES) if (j <= i) {
            MatrixB b;
            LOAD_B(b, matrices, TILE_OF(0, j, i) * TILE_QUADS, MATRIX_PITCH);
            sum = split_mad(high[j], low[j], b, sum);
        }
        EACH_ELEMENT {
            const float read = ELEMENT(by_query[i], e) * AT(query_factors, i);
            STAGED(PART * CHUNK, i) = fma(ELEMENT(sum, e), power * (1.0f / to_float(PARTS)), read);
        }
    }
}

// For the chunk that follows `done` tokens of the span, and the tile whose first column in the head is `column`.
// Subgroups that share columns journal one tile of tokens each.
INLINE void journal_writes(CONTEXT Span span, int done, int head, int column, float u[OF_CHUNK], float power, float spoilt[OF_TILE]) {
    EACH(i, CEIL_DIV(TILES, PARTS)) EACH_ELEMENT {
        const int token = PART * TILE + TOKEN, at = later_entry(PASS span, done, token) + JOURNAL_WRITTEN + head * V + column + matrix_row(e);
        const bool exists = token < min(CHUNK, span.count - done) && (V % COLUMNS == 0 || column + matrix_row(e) < V);
        if (exists) ST(journal, at, MARKED((PART == 0 ? AT(u, i) : AT(u, TILES - 1)) * power, token));
    }
}

// Makes operands of u times `factor`, faded to the chunk's end. One NaN is enough to spoil a column of S.
INLINE void split_writes(CONTEXT float u[OF_CHUNK], float factor, float spoilt[OF_TILE], INOUT MatrixA high[TOKEN_TILES], INOUT MatrixA low[TOKEN_TILES]) {
    EACH_OF_CHUNK {
        AT(u, i) *= DECAY_SINCE * factor;
        if (i == 0 && ROW_SLOT(e) == e) AT(u, i) = MARKED(AT(u, i), CHUNK - 1);
    }
    EACH(i, TILES) SPLIT(AT(u, i), high[i], low[i])
}
