// Carries S through all of a span's chunks in one launch, on matrix units (formulas in include/solve.h).
//
// Everything is transposed, so that a subgroup owns TILE columns of one head's S as a row of
// float32 accumulators, and each product's result is the next one's A operand:
//   S^T [TILE, K]  ->  r^T, u^T and out^T [TILE, CHUNK]  ->  S^T
// Subgroups share only the chunk's inputs, which are fetched one chunk ahead.
//
// Operands are scaled by a power of two into float16's range, so no size of state overflows. Sums
// over tokens cancel when keys are alike, so their operands come as two float16 halves each.

#include "include/matrix_operand.h"
#include "include/quads.h"
#include "include/scaling.h"
#include "include/spans.h"
#include "include/state_source.h"

#define KEY_TILES (KP / TILE)
#define TILES (CHUNK / TILE)
#define KEY_QUADS (KP / 8)
#define KEY_PITCH (KEY_QUADS + 1)
#define TOKEN_QUADS (CHUNK / 8)
#define TOKEN_PITCH (TOKEN_QUADS + 1)
#define VALUE_QUADS (COLUMNS / 8)
#define VALUE_PITCH (VALUE_QUADS + 1)
#define STAGED_PITCH (COLUMNS + 4)
#define KEY_LOADS CEIL_DIV(CHUNK * KEY_QUADS, GROUP)
#define MATRIX_LOADS CEIL_DIV(4 * CHUNK * TOKEN_QUADS, GROUP)
#define VALUE_LOADS CEIL_DIV(CHUNK * VALUE_QUADS, GROUP)
// Whether load n of a round is within `count`; a constant where the rounds come out even.
#define WITHIN(n, count) ((count) % GROUP == 0 || (n) * GROUP + LOCAL_ID < (count))
#define EACH_ELEMENT UNROLL for (int e = 0; e < ELEMENTS; e++)

// The scaling that brings the subgroup's largest `size` to 2^exponent.
INLINE float2 common_scaling(float size, int exponent) {
    uint bits = as_uint(size);
#ifdef GLSL
    bits = subgroupMax(bits);
#else
    asm volatile("redux.sync.max.u32 %0, %0, -1;" : "+r"(bits));
#endif
    return power_scaling(as_float(bits), exponent);
}

#define SPLIT(tile, high, low)                                            \
    {                                                                     \
        MatrixC leading = tile, rest = tile;                              \
        EACH_ELEMENT {                                                    \
            ELEMENT(leading, e) = leading_bits(ELEMENT(tile, e));         \
            ELEMENT(rest, e) = ELEMENT(tile, e) - ELEMENT(leading, e);    \
        }                                                                 \
        high = matrix_operand(PASS leading);                              \
        low = matrix_operand(PASS rest);                                  \
    }

// sum += (high + low) times tile (j, i) of M^T (which = 0) or P^T.
INLINE MatrixC triangle_mad(CONTEXT MatrixA high, MatrixA low, int which, int j, int i, MatrixC sum) {
    const int at = (2 * which * CHUNK + j * TILE) * TOKEN_PITCH + i * TILE_QUADS;
    MatrixB leading, rest;
    LOAD_B(leading, matrices, at, TOKEN_PITCH);
    LOAD_B(rest, matrices, at + CHUNK * TOKEN_PITCH, TOKEN_PITCH);
    return matrix_mad(high, leading, matrix_mad(low, leading, matrix_mad(high, rest, sum)));
}

KERNEL {
    const int column_tiles = CEIL_DIV(V, COLUMNS), first_column = GROUP_ID % column_tiles * COLUMNS;
    const int head = GROUP_ID / column_tiles % p.heads, key_head = head / (p.heads / p.key_heads);
    const Span span = load_span(PASS GROUP_ID / column_tiles / p.heads);
    const int stride = 2 * p.key_heads * KP + p.heads * VP, own = SUBGROUP_ID * TILE;
    const int first_element = (span.row * p.heads + head) * K * V + first_column + own;

    MatrixC s[KEY_TILES];
    UNROLL for (int d = 0; d < KEY_TILES; d++) {
        s[d] = matrix_fill(0.0f);
        EACH_ELEMENT {
            const int row = d * TILE + matrix_column(e), at = first_element + row * V + matrix_row(e);
            if (row < K && first_column + own + matrix_row(e) < V) ELEMENT(s[d], e) = LD_STATE(span, at);
        }
    }

    NO_UNROLL for (int next = 0; next < span.count + CHUNK && span.count > 0; next += CHUNK) {
        // The last round has nothing to fetch, and takes its own chunk again.
        const int chunk = span.chunk + min(next, span.count - 1) / CHUNK, unit = chunk * p.heads + head;
        uint4 next_q[KEY_LOADS], next_k[KEY_LOADS], next_matrices[MATRIX_LOADS], next_v[VALUE_LOADS];
        UNROLL for (int n = 0; n < KEY_LOADS; n++) {
            const int i = WITHIN(n, CHUNK * KEY_QUADS) ? n * GROUP + LOCAL_ID : 0;
            const int at = (chunk * CHUNK + i / KEY_QUADS) * stride + key_head * KP + i % KEY_QUADS * 8;
            next_q[n] = LDW4(prepared, at);
            next_k[n] = LDW4(prepared, at + p.key_heads * KP);
        }
        UNROLL for (int n = 0; n < MATRIX_LOADS; n++) {
            const int i = WITHIN(n, 4 * CHUNK * TOKEN_QUADS) ? n * GROUP + LOCAL_ID : 0;
            next_matrices[n] = LDW4(solved, unit * 4 * CHUNK * CHUNK + 8 * i);
        }
        UNROLL for (int n = 0; n < VALUE_LOADS; n++) {
            const int i = WITHIN(n, CHUNK * VALUE_QUADS) ? n * GROUP + LOCAL_ID : 0;
            const int column = min(first_column + i % VALUE_QUADS * 8, VP - 8);
            next_v[n] = LDW4(prepared, (chunk * CHUNK + i / VALUE_QUADS) * stride + 2 * p.key_heads * KP + head * VP + column);
        }
        const float4 next_weight = LD4(weights, 4 * (unit * (CHUNK + 1) + min(LOCAL_ID, CHUNK)));
        const float next_reach = LD(reach, unit * CHUNK + min(LOCAL_ID, CHUNK - 1));

        if (next > 0) {
            float4 sizes = splat4(0.0f);
            UNROLL for (int d = 0; d < KEY_TILES; d++) {
                float size = 0.0f;
                EACH_ELEMENT size = fmax(size, fabs(ELEMENT(s[d], e)));
                sizes = make4(sizes.y, sizes.z, sizes.w, fmax(sizes.x, size));
            }
            const float2 of_s = common_scaling(fmax(fmax(sizes.x, sizes.y), fmax(sizes.z, sizes.w)), 14);
            MatrixC by_key[TILES], by_query[TILES];
            UNROLL for (int i = 0; i < TILES; i++) by_key[i] = by_query[i] = matrix_fill(0.0f);
            UNROLL for (int d = 0; d < KEY_TILES; d++) {
                MatrixC scaled = s[d];
                EACH_ELEMENT ELEMENT(scaled, e) = ELEMENT(s[d], e) * of_s.x;
                const MatrixA a = matrix_operand(PASS scaled);
                UNROLL for (int i = 0; i < TILES; i++) {
                    MatrixB key, query;
                    LOAD_B_T(key, keys, i * TILE * KEY_PITCH + d * TILE_QUADS, KEY_PITCH);
                    LOAD_B_T(query, queries, i * TILE * KEY_PITCH + d * TILE_QUADS, KEY_PITCH);
                    by_key[i] = matrix_mad(a, key, by_key[i]);
                    by_query[i] = matrix_mad(a, query, by_query[i]);
                }
            }

            // by_key becomes r. M's entries are below 1, so with r below 2^10, u stays below 2^15.
            float size = 0.0f;
            UNROLL for (int i = 0; i < TILES; i++) {
                EACH_ELEMENT {
                    const int token = i * TILE + matrix_column(e), column = own + matrix_row(e);
                    const uint word = QUAD_WORD(values, token * VALUE_PITCH + (column >> 3), column >> 1 & 3);
                    const float value = unpack_halves(word >> (16 * (column & 1))).x;
                    const float4 weight = token_weights[token];
                    ELEMENT(by_key[i], e) = fma(weight.x, value, weight.y * (of_s.y * ELEMENT(by_key[i], e)));
                    size = fmax(size, fabs(ELEMENT(by_key[i], e)));
                }
            }
            const float2 of_r = common_scaling(size, 9);
            MatrixA high[TILES], low[TILES];
            MatrixC u[TILES];
            UNROLL for (int i = 0; i < TILES; i++) {
                EACH_ELEMENT ELEMENT(by_key[i], e) = ELEMENT(by_key[i], e) * of_r.x;
                SPLIT(by_key[i], high[i], low[i]);
                u[i] = matrix_fill(0.0f);
                UNROLL for (int j = 0; j < TILES; j++) if (j <= i) u[i] = triangle_mad(PASS high[j], low[j], 0, j, i, u[i]);
            }

            UNROLL for (int i = 0; i < TILES; i++) {
                SPLIT(u[i], high[i], low[i]);
                MatrixC within = matrix_fill(0.0f);
                UNROLL for (int j = 0; j < TILES; j++) if (j <= i) within = triangle_mad(PASS high[j], low[j], 1, j, i, within);
                EACH_ELEMENT {
                    const int token = i * TILE + matrix_column(e);
                    const float sum = fma(token_reach[token], of_s.y * ELEMENT(by_query[i], e), of_r.y * ELEMENT(within, e));
                    staged[token * STAGED_PITCH + own + matrix_row(e)] = token_weights[token].z * sum;
                }
            }

            UNROLL for (int i = 0; i < TILES; i++) {
                EACH_ELEMENT ELEMENT(u[i], e) = ELEMENT(u[i], e) * token_weights[i * TILE + matrix_column(e)].w;
                SPLIT(u[i], high[i], low[i]);
            }
            const float decay = token_weights[CHUNK].x + token_weights[CHUNK].y;
            UNROLL for (int d = 0; d < KEY_TILES; d++) {
                MatrixC added = matrix_fill(0.0f);
                UNROLL for (int j = 0; j < TILES; j++) {
                    MatrixB key;
                    LOAD_B(key, keys, j * TILE * KEY_PITCH + d * TILE_QUADS, KEY_PITCH);
                    added = matrix_mad(high[j], key, matrix_mad(low[j], key, added));
                }
                EACH_ELEMENT ELEMENT(s[d], e) = fma(ELEMENT(added, e), of_r.y, ELEMENT(s[d], e) * decay);
            }
        }
        BARRIER();

        UNROLL for (int n = 0; n < CEIL_DIV(CHUNK * COLUMNS / 4, GROUP); n++) {
            const int i = n * GROUP + LOCAL_ID, token = i / (COLUMNS / 4), column = i % (COLUMNS / 4) * 4;
            const int t = next - CHUNK + token, at = token * STAGED_PITCH + column;
            if (WITHIN(n, CHUNK * COLUMNS / 4) && next > 0 && t < span.count) {
                ST_QUAD(result, ((span.first + t) * p.heads + head) * V + first_column + column, V - first_column - column,
                        make4(staged[at], staged[at + 1], staged[at + 2], staged[at + 3]));
            }
        }
        UNROLL for (int n = 0; n < KEY_LOADS; n++) {
            const int i = n * GROUP + LOCAL_ID, at = i / KEY_QUADS * KEY_PITCH + i % KEY_QUADS;
            if (WITHIN(n, CHUNK * KEY_QUADS)) {
                queries[at] = next_q[n];
                keys[at] = next_k[n];
            }
        }
        UNROLL for (int n = 0; n < MATRIX_LOADS; n++) {
            const int i = n * GROUP + LOCAL_ID;
            if (WITHIN(n, 4 * CHUNK * TOKEN_QUADS)) matrices[i / TOKEN_QUADS * TOKEN_PITCH + i % TOKEN_QUADS] = next_matrices[n];
        }
        UNROLL for (int n = 0; n < VALUE_LOADS; n++) {
            const int i = n * GROUP + LOCAL_ID;
            if (WITHIN(n, CHUNK * VALUE_QUADS)) values[i / VALUE_QUADS * VALUE_PITCH + i % VALUE_QUADS] = next_v[n];
        }
        if (LOCAL_ID <= CHUNK) token_weights[LOCAL_ID] = next_weight;
        if (LOCAL_ID < CHUNK) token_reach[LOCAL_ID] = next_reach;
        BARRIER();
    }

    UNROLL for (int d = 0; d < KEY_TILES; d++) {
        EACH_ELEMENT {
            const int row = d * TILE + matrix_column(e), at = first_element + row * V + matrix_row(e);
            if (row < K && first_column + own + matrix_row(e) < V) ST(state, at, ELEMENT(s[d], e));
        }
    }
}
