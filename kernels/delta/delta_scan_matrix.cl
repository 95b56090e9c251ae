// Carries S through the chunks of p.together spans in one launch, on matrix units (formulas in
// solve.h). A work-group owns COLUMNS columns of one head's S.
//
// Everything is transposed, so that each product's result is the next one's A operand:
//   S^T [TILE, K]  ->  r^T, u^T and out^T [TILE, CHUNK]  ->  S^T
// With PARTS = 1, a subgroup owns TILE columns and also takes its share in moving data. But each
// chunk waits for the one before, so where heads are too few to fill the device, PARTS = 2 shortens
// that chain: two subgroups share TILE columns, each with half of the rows, and two more only move.
//
//                   computing                           moving (scan_feed.h)
//   first phase     k S and q S, over the own rows      matrices in, the last chunk's output out
//   second phase    r, u, the output and the new S      the next chunk's q, k, v and weights in
//
// Operands are scaled by a power of two into float16's range, so no size of state overflows. Sums
// over tokens cancel when keys are alike, so their operands come as two float16 halves each.

#include "../include/matrix_operand.h"
#include "scan_feed.h"
#include "../include/scaling.h"
#include "state_source.h"

#define OWN_TILES (KP / TILE / PARTS)
#define TILES (CHUNK / TILE)
#define TOKEN_ELEMENTS (TILES * ELEMENTS)
#define EACH_ELEMENT EACH(e, ELEMENTS)

// A running maximum in four chains, which do not wait for each other.
INLINE float4 with_size(float4 sizes, float x) { return make4(sizes.y, sizes.z, sizes.w, fmax(sizes.x, fabs(x))); }
INLINE float largest_of(float4 sizes) { return fmax(fmax(sizes.x, sizes.y), fmax(sizes.z, sizes.w)); }

// The scaling that brings the subgroup's largest `size` to 2^exponent.
INLINE float2 common_scaling(float size, int exponent) {
    return power_scaling(as_float(subgroup_largest(as_uint(size))), exponent);
}

#define SPLIT(tile, factor, high, low)                       \
    {                                                        \
        MatrixC leading = tile, rest = tile;                 \
        EACH_ELEMENT {                                       \
            const float whole = ELEMENT(tile, e) * (factor); \
            ELEMENT(leading, e) = leading_bits(whole);       \
            ELEMENT(rest, e) = whole - leading_bits(whole);  \
        }                                                    \
        high = matrix_operand(PASS leading);                 \
        low = matrix_operand(PASS rest);                     \
    }

// sum += (high + low) times tile (j, i) of M^T (which = 0) or P^T.
INLINE MatrixC triangle_mad(CONTEXT MatrixA high, MatrixA low, int which, int j, int i, MatrixC sum) {
    const int at = (2 * which * CHUNK + j * TILE) * TOKEN_PITCH + i * TILE_QUADS;
    MatrixB leading, rest;
    LOAD_B(leading, matrices, at, TOKEN_PITCH);
    LOAD_B(rest, matrices, at + CHUNK * TOKEN_PITCH, TOKEN_PITCH);
    return matrix_mad(low, leading, matrix_mad(high, rest, matrix_mad(high, leading, sum)));
}

KERNEL {
    const int column_tiles = CEIL_DIV(V, COLUMNS), first_span = GROUP_ID / column_tiles / p.heads * p.together;
    const int head = GROUP_ID / column_tiles % p.heads, first_column = GROUP_ID % column_tiles * COLUMNS;
    const bool computes = PARTS == 1 || SUBGROUP_ID < MOVERS / SUBGROUP, moves = PARTS == 1 || !computes;
    const int part = SUBGROUP_ID & (PARTS - 1), own = (SUBGROUP_ID >> (PARTS - 1)) * TILE, first_row = part * OWN_TILES * TILE;

    Span span = load_span(PASS first_span);
    // With two parts no register is to spare for a second span, so p.together is 1.
    const int end_span = first_span + (PARTS > 1 ? 1 : min(p.together, span.left));
    Feed feed = {head, head / (p.heads / p.key_heads), first_column, span.chunk, 0, 0};
    uint4 held[HELD];
    if (moves) start_feed(PASS feed, held);
    BARRIER();

    for (int index = first_span; index < end_span; index++) {
        const Span next_span = PARTS > 1 ? span : load_span(PASS min(index + 1, end_span - 1));
        const int first_element = ((span.row * p.heads + head) * K + first_row) * V + first_column + own;
#define EACH_OF_STATE EACH(d, OWN_TILES) EACH_ELEMENT
#define IN_STATE \
    ((KP == K || first_row + d * TILE + matrix_column(e) < K) && (V % COLUMNS == 0 || first_column + own + matrix_row(e) < V))
#define STATE_AT (first_element + (d * TILE + matrix_column(e)) * V + matrix_row(e))

        // S is s times `unit`, a power of two.
        MatrixC s[OWN_TILES];
        float unit = 0.0f;
        EACH(d, OWN_TILES) s[d] = matrix_fill(0.0f);
        if (computes && (HAS(initial) || !STARTS_FRESH(span))) {
            if (HAS(initial) && STARTS_FRESH(span)) {
                EACH_OF_STATE ELEMENT(s[d], e) = LD(initial, IN_STATE ? STATE_AT : 0);
            } else {
                EACH_OF_STATE ELEMENT(s[d], e) = LD(state, IN_STATE ? STATE_AT : 0);
            }
            EACH_OF_STATE ELEMENT(s[d], e) = IN_STATE ? ELEMENT(s[d], e) : 0.0f;
            float size = 0.0f;
            EACH_OF_STATE size = fmax(size, fabs(ELEMENT(s[d], e)));
            // A span without tokens hands its state on exactly.
            const float2 scaling = common_scaling(span.count > 0 ? size : 1.0f, span.count > 0 ? 13 : 0);
            EACH_OF_STATE ELEMENT(s[d], e) *= scaling.x;
            unit = scaling.y;
        }

        NO_UNROLL for (int done = 0; done < span.count; done += CHUNK) {
            MatrixC by_query[TILES];
            MatrixB own_keys[OWN_TILES * TILES];
            float r[TOKEN_ELEMENTS], fading[TOKEN_ELEMENTS];
            float kept = 0.0f, largest = 0.0f;
            if (moves) feed = feed_matrices(PASS feed, span.first + done, span.count - done, held);
            if (computes) {
                MatrixC by_key[TILES];
                float4 sizes = splat4(1.0f / 16384.0f);  // never 0, which would leave `unit` unbounded
                EACH(i, TILES) by_key[i] = by_query[i] = matrix_fill(0.0f);
                EACH(d, OWN_TILES) {
                    const MatrixA a = matrix_operand(PASS s[d]);
                    EACH(i, TILES) {
                        const int at = i * TILE * KEY_PITCH + first_row / 8 + d * TILE_QUADS;
                        MatrixB key, query;
                        LOAD_B_T(key, keys, at, KEY_PITCH);
                        LOAD_B_T(query, queries, at, KEY_PITCH);
                        if (PARTS > 1) LOAD_B(own_keys[d * TILES + i], keys, at, KEY_PITCH);
                        by_key[i] = matrix_mad(a, key, by_key[i]);
                        by_query[i] = matrix_mad(a, query, by_query[i]);
                    }
                    EACH_ELEMENT sizes = with_size(sizes, ELEMENT(s[d], e));
                }
                largest = largest_of(sizes);
                kept = (token_weights[CHUNK].x + token_weights[CHUNK].y) * unit;
                EACH(i, TILES) EACH_ELEMENT {
                    const int token = i * TILE + matrix_column(e), column = own + matrix_row(e);
                    const uint word = QUAD_WORD(values, token * VALUE_PITCH + (column >> 3), column >> 1 & 3);
                    const float value = unpack_halves(word >> (16 * (column & 1))).x;
                    const float4 weight = token_weights[token];
                    r[i * ELEMENTS + e] = fma(weight.y * unit, ELEMENT(by_key[i], e), (weight.x / to_float(PARTS)) * value);
                    ELEMENT(by_query[i], e) *= weight.z * unit;
                    fading[i * ELEMENTS + e] = weight.w;
                }
                if (PARTS > 1) EACH(n, CEIL_DIV(TOKEN_ELEMENTS, 4)) {
                    exchange[n * MOVERS + LOCAL_ID] = make4(r[4 * n], r[(4 * n + 1) % TOKEN_ELEMENTS],
                                                            r[(4 * n + 2) % TOKEN_ELEMENTS], r[(4 * n + 3) % TOKEN_ELEMENTS]);
                }
            } else {
                // Left unset, these would keep their registers all the way round the loop.
                EACH(n, TOKEN_ELEMENTS) r[n] = fading[n] = 0.0f;
                EACH(i, TILES) by_query[i] = matrix_fill(0.0f);
                EACH(n, OWN_TILES * TILES) own_keys[n] = matrix_b_zero();
            }
            BARRIER();

            if (computes) {
                MatrixC u[TILES], sum = matrix_fill(0.0f);
                MatrixA high[TILES], low[TILES];
                float4 sizes = splat4(0.0f);
                EACH(n, TOKEN_ELEMENTS) {
                    if (PARTS > 1) r[n] += part4(exchange[n / 4 * MOVERS + (LOCAL_ID ^ SUBGROUP)], n % 4);
                    sizes = with_size(sizes, r[n]);
                }
                // M's entries are below 1, so with r below 2^10, u stays below 2^15.
                const float2 of_r = common_scaling(largest_of(sizes), 9);
                sizes = splat4(0.0f);
                EACH(i, TILES) {
                    EACH_ELEMENT ELEMENT(sum, e) = r[i * ELEMENTS + e];
                    SPLIT(sum, of_r.x, high[i], low[i]);
                    u[i] = matrix_fill(0.0f);
                    EACH(j, TILES) if (j <= i) u[i] = triangle_mad(PASS high[j], low[j], 0, j, i, u[i]);
                }
                MatrixC faded[TILES];
                EACH(i, TILES) {
                    faded[i] = u[i];
                    EACH_ELEMENT {
                        ELEMENT(faded[i], e) = ELEMENT(u[i], e) * fading[i * ELEMENTS + e];
                        sizes = with_size(sizes, ELEMENT(faded[i], e));
                    }
                }
                // A bound on each of the new S's two terms, since keys are below 8.
                const float2 of_s = common_scaling(fmax(largest * kept, largest_of(sizes) * of_r.y * to_float(8 * CHUNK)), 13);

                // Two subgroups take one tile of u each through P, and the movers add their outputs.
                if (PARTS > 1) EACH_ELEMENT ELEMENT(u[0], e) = part == 0 ? ELEMENT(u[0], e) : TILES > 1 ? ELEMENT(u[TILES - 1], e) : 0.0f;
                EACH(i, TILES) {
                    if (i == 0 || PARTS == 1) SPLIT(u[i], 1.0f, high[i], low[i]);
                    sum = triangle_mad(PASS high[0], low[0], 1, part * (TILES - 1), i, matrix_fill(0.0f));
                    if (i > 0 && PARTS == 1) sum = triangle_mad(PASS high[i], low[i], 1, i, i, sum);
                    EACH_ELEMENT {
                        const int token = part * CHUNK + i * TILE + matrix_column(e);
                        QUAD_FLOAT(staged, token * STAGED_PITCH + own / 4, matrix_row(e)) =
                            fma(ELEMENT(sum, e), of_r.y, ELEMENT(by_query[i], e));
                    }
                }

                // If all of u has faded, the factor may be infinite, and its products must be 0.
                const float into_s = fmin(of_r.y * of_s.x, 1e38f);
                EACH(i, TILES) SPLIT(faded[i], into_s, high[i], low[i]);
                kept *= of_s.x;
                unit = of_s.y;
                // Matrix units round their sums towards zero, so S itself is added outside them.
                EACH(d, OWN_TILES) {
                    sum = matrix_fill(0.0f);
                    EACH(j, TILES) {
                        MatrixB key;
                        if (PARTS > 1) key = own_keys[d * TILES + j];
                        else LOAD_B(key, keys, j * TILE * KEY_PITCH + d * TILE_QUADS, KEY_PITCH);
                        sum = matrix_mad(high[j], key, matrix_mad(low[j], key, sum));
                    }
                    EACH_ELEMENT ELEMENT(s[d], e) = fma(ELEMENT(s[d], e), kept, ELEMENT(sum, e));
                }
            }
            if (PARTS == 1) BARRIER();
            if (moves) feed_tokens(PASS feed, held);
            BARRIER();
        }

        if (computes && span.left != 0) EACH_OF_STATE if (IN_STATE) ST(state, STATE_AT, ELEMENT(s[d], e) * unit);
        span = next_span;
    }
    if (moves) store_outputs(PASS feed, held);
}
