// Takes keys into running softmaxes on matrix units, with float32's precision and range:
// S = Q K^T, P = exp(S - top), acc += P V. attention.h gives the buffers.
//
// Each operand is cut into three bfloat16 thirds of eight bits, x = x0 + x1 + x2 exactly, and a product
// is the six terms x_i y_j with i + j < 3. Matrix units truncate their sums, which over many keys would
// add up to a bias, so each block's sums start from zero and are then added to acc.
//
// A work-group owns ROWS rows, and each subgroup a tile of them, whose queries and sums stay in registers.
// `stage` holds first one third of the queries at a time, and then the thirds of a block of keys and values.

#define KEYS TILE
#include "key_blocks.h"
#include "../include/matrix_operand.h"
#include "page_runs.h"

#define K_RUNS (DP / 8)
#define V_RUNS (DVP / 8)
#define K_STRIDE (K_RUNS + 1)
#define V_STRIDE (V_RUNS + 1)
#define VALUES_AT (KEYS * K_STRIDE)
#define THIRD_QUADS (KEYS * (K_STRIDE + V_STRIDE))
#define EACH_ROW(e) EACH(e, ELEMENTS) if (ROW_SLOT(e) == e)

// What is left of x without its first `count` thirds. Its leading 16 bits are the next.
INLINE float rest_of(float x, int count) {
    PRECISE float rest = x;
    EACH(i, 2) if (i < count) rest -= as_float(as_uint(rest) & 0xffff0000u);
    return rest;
}
INLINE uint third_pair(float first, float second, int third) {
    return as_uint(rest_of(first, third)) >> 16 | (as_uint(rest_of(second, third)) & 0xffff0000u);
}
INLINE uint4 third_quad(float4 low, float4 high, int third) {
    return make_uint4(third_pair(low.x, low.y, third), third_pair(low.z, low.w, third),
                      third_pair(high.x, high.y, third), third_pair(high.z, high.w, third));
}

// Runs the statement that follows for the terms x_i y_j other than x_0 y_0, the smallest first.
#define EACH_SMALL_TERM(i, j) UNROLL for (int n_ = 0, i = 2, j = 0; n_ < 5; n_++, i = (n_ < 3 ? 2 : 4) - n_, j = n_ % 3)

#define LOAD_KEYS(segment) FOR_RUNS(KEYS, K_RUNS) { LOAD_KEY_RUN(key_runs[i], segment, page, slot + row, index) }
#define LOAD_VALUES(segment) FOR_RUNS(KEYS, V_RUNS) { LOAD_VALUE_RUN(value_runs[i], segment, page, slot + row, index) }

KERNEL {
    const Tile t = find_tile(PASS GROUP_ID);
    if (t.rows == 0) return;
    const int first = first_block(PASS t, KEYS), first_row = SUBGROUP_ID * TILE;
    int page = page_of_block(PASS t, first), slot = first * KEYS & (PAGE - 1);
    list_rows(PASS t);

    MatrixA queries[3][DP / TILE];
    EACH(third, 3) {
        if (third > 0) BARRIER();
        FOR_RUNS(ROWS, K_RUNS)
            stage[row * K_STRIDE + index] = third_quad(listed_query4(PASS row, 8 * index), listed_query4(PASS row, 8 * index + 4), third);
        BARRIER();
        EACH(d, DP / TILE) LOAD_A(queries[third][d], stage, first_row * K_STRIDE + d * TILE_QUADS, K_STRIDE);
    }

    MatrixC acc[DVP / TILE];
    float top[ELEMENTS], total[ELEMENTS];  // by row slot; total is this lane's part
    EACH(n, DVP / TILE) acc[n] = matrix_fill(0.0f);
    EACH(e, ELEMENTS) {
        const int r = first_row + matrix_row(e), at = partial_at(PASS LISTED_ROW(r), t.split) + matrix_column(e);
        const float4 stats = load_stats(PASS t, r);
        top[e] = stats.x;
        total[e] = matrix_column(e) == 0 ? stats.y : 0.0f;
        if (p.resume != 0) EACH(n, DVP / TILE) ELEMENT(acc[n], e) = LD(partial, at + n * TILE);
    }

    Run key_runs[RUNS_EACH(KEYS, K_RUNS)], value_runs[RUNS_EACH(KEYS, V_RUNS)];
    if (first * KEYS < t.end_key) { FROM_PAGE(page, LOAD_KEYS) FROM_VALUES(page, LOAD_VALUES) }
    NO_UNROLL for (int block = first; block * KEYS < t.end_key; block += p.splits) {
        const int start = block * KEYS, next = block + p.splits;
        page = page_of_block(PASS t, next);
        slot = next * KEYS & (PAGE - 1);
        BARRIER();
        FOR_RUNS(KEYS, K_RUNS) EACH(third, 3)
            stage[third * THIRD_QUADS + row * K_STRIDE + index] = third_quad(key4(key_runs[i], key_runs[0], 0), key4(key_runs[i], key_runs[0], 1), third);
        FOR_RUNS(KEYS, V_RUNS) {
            float4 low = value4(value_runs[i], 0), high = value4(value_runs[i], 1);
            if (must_drop(PASS t, start + row, are_finite(low, high))) low = high = splat4(0.0f);
            EACH(third, 3) stage[third * THIRD_QUADS + VALUES_AT + row * V_STRIDE + index] = third_quad(low, high, third);
        }
        BARRIER();
        if (next * KEYS < t.end_key) { FROM_PAGE(page, LOAD_KEYS) FROM_VALUES(page, LOAD_VALUES) }

        MatrixB b[3];
        MatrixC scores = matrix_fill(0.0f), small = matrix_fill(0.0f);
        EACH(d, DP / TILE) {
            EACH(third, 3) LOAD_B_T(b[third], stage, third * THIRD_QUADS + d * TILE_QUADS, K_STRIDE);
            EACH_SMALL_TERM(i, j) small = matrix_mad(queries[i][d], b[j], small);
            scores = matrix_mad(queries[0][d], b[0], scores);
        }
        EACH(e, ELEMENTS) ELEMENT(scores, e) = scaled(PASS ELEMENT(scores, e) + ELEMENT(small, e));
        if (may_hide(PASS start)) EACH(e, ELEMENTS)
            ELEMENT(scores, e) = biased(ELEMENT(scores, e), bias_of(PASS t, first_row + matrix_row(e), start + matrix_column(e)));

        float risen[ELEMENTS], kept[ELEMENTS];
        EACH_ROW(e) risen[e] = top[e];
        EACH(e, ELEMENTS) risen[ROW_SLOT(e)] = fmax(risen[ROW_SLOT(e)], ELEMENT(scores, e));
        EACH_ROW(e) {
            risen[e] = row_max(risen[e]);
            kept[e] = weight_of(top[e], risen[e]);
            top[e] = risen[e];
            total[e] *= kept[e];
        }
        EACH(e, ELEMENTS) {
            ELEMENT(scores, e) = weight_of(ELEMENT(scores, e), top[ROW_SLOT(e)]);
            total[ROW_SLOT(e)] += ELEMENT(scores, e);
        }
        MatrixA weights[3];
        EACH(third, 3) {
            EACH(e, ELEMENTS) ELEMENT(small, e) = as_float(as_uint(rest_of(ELEMENT(scores, e), third)) & 0xffff0000u);
            weights[third] = matrix_operand(PASS small);
        }
        EACH(n, DVP / TILE) {
            MatrixC sums = matrix_fill(0.0f);
            EACH(third, 3) LOAD_B(b[third], stage, third * THIRD_QUADS + VALUES_AT + n * TILE_QUADS, V_STRIDE);
            EACH_SMALL_TERM(i, j) sums = matrix_mad(weights[i], b[j], sums);
            sums = matrix_mad(weights[0], b[0], sums);
            EACH(e, ELEMENTS) ELEMENT(acc[n], e) = ELEMENT(acc[n], e) * kept[ROW_SLOT(e)] + ELEMENT(sums, e);
        }
    }

    GLOBAL_BARRIER();
    EACH_ROW(e) total[e] = row_sum(total[e]) + as_float(spoilt_rows[first_row + matrix_row(e)]);
    EACH(e, ELEMENTS) if (first_row + matrix_row(e) < t.rows) {
        const int row = LISTED_ROW(first_row + matrix_row(e)), at = partial_at(PASS row, t.split), column = matrix_column(e);
        const float own_top = top[ROW_SLOT(e)], own_total = total[ROW_SLOT(e)];
        if (p.direct != 0) {
            const float factor = output_factor(PASS row, own_top, own_total);
            EACH(n, DVP / TILE) if (column + n * TILE < DV) ST(result, row * DV + column + n * TILE, ELEMENT(acc[n], e) * factor);
        } else {
            EACH(n, DVP / TILE) ST(partial, at + column + n * TILE, ELEMENT(acc[n], e));
            if (column == 0) ST4(partial, at + PARTIAL_STATS, make4(own_top, own_total, 0.0f, 0.0f));
        }
    }
}
