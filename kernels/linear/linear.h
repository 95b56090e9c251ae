// What the kernels of `linear` share:  result = y + residual,  where y = x weight^T + bias,  or with PAIRS
//   result[j] = silu(y[2 j]) y[2 j + 1] + residual[j].
//
//   x       [p.rows, p.depth], p.x_stride apart       weight  p.columns rows, as in weights.h
//   result, residual  [p.rows, p.width]. With SECTIONS, the columns are cut at p.cut1 to p.cut3, and the
//           sections follow one another, each dense.
//   g, beta [p.rows, p.heads], if there are `rates`: the columns a and b that follow the result's become
//           rates * softplus(a) and, as STRENGTH is 0, 1 or 2, sigmoid(b), 2 sigmoid(b) or softplus(b).
//   routes  [tiles, 1 + ROWS], if given: each tile's expert, and its rows of result or -1. The expert
//           has its own p.columns rows of weight, and a result row r is made from row r / p.share of x.
//   slots   if given, `weight` is a cache, and this has each expert's place in it.
//
// The launch makes the columns of y from p.first on. A work-group owns a tile of ROWS rows and COLUMNS
// columns, and one of p.splits stretches of p.stretch along the depth. Each stretch has its own p.rows
// rows of result, which linear_finish adds up.

#include "../include/activations.h"
#include "weights.h"

struct Tile {
    int index;         // among the tiles of rows
    int first_column;
    int first_weight;  // the row of `weight` for column 0; negative if the tile is idle
    int split;
};
#ifndef GLSL
typedef struct Tile Tile;
#endif

// Neighbouring groups share weights, which then come from memory once.
INLINE Tile find_tile(CONTEXT_ONLY) {
    const int rest = p.tiles == 1 ? GROUP_ID : GROUP_ID / p.tiles, across = p.splits == 1 ? rest : rest / p.splits;
    Tile t;
    t.index = GROUP_ID - rest * p.tiles;
    t.split = rest - across * p.splits;
    t.first_column = across * COLUMNS;
    t.first_weight = 0;
    if (HAS(routes)) {
        const int listed = LDI(routes, t.index * (1 + ROWS));
        const int expert = (HAS(slots) && listed >= 0 ? LDI(slots, listed) : listed) - p.first_expert;
        t.first_weight = expert < 0 || expert >= p.experts ? -1 : expert * p.columns;
    }
    return t;
}

// The tile's row m in result, or -1. Nothing has written the rows of an idle tile.
INLINE int result_row(CONTEXT Tile t, int m) {
    if (HAS(routes)) return t.first_weight < 0 ? -1 : LDI(routes, t.index * (1 + ROWS) + 1 + m);
    return t.index * ROWS + m < p.rows ? t.index * ROWS + m : -1;
}

// Where that row starts in x. One that does not exist reads the first, and is never stored.
INLINE int x_start(CONTEXT Tile t, int m) {
    const int row = max(result_row(PASS t, m), 0);
    return (HAS(routes) ? row / p.share : row) * p.x_stride;
}

INLINE int weight_row(CONTEXT Tile t, int n) { return max(t.first_weight, 0) + min(t.first_column + n, p.columns - 1); }

// The results that four columns of y make, and how many of them exist from a column of this launch on.
// With WHOLE_QUADS that is all or none, and they are aligned.
#define RESULTS (PAIRS != 0 ? 2 : 4)
#define RESULTS_FROM(column) ((p.columns - (column)) / (4 / RESULTS))
#define LD_SOME(b, i, n) make4(LD(b, i), (n) > 1 ? LD(b, (i) + 1) : 0.0f, (n) > 2 ? LD(b, (i) + 2) : 0.0f, (n) > 3 ? LD(b, (i) + 3) : 0.0f)

#define HAS_EARLY (HAS(residual) || (HAS(bias) && PAIRS == 0))

// The bias and the residual, as far as they are added last. It is apart from `finish`, so that it can be
// loaded early.
INLINE float4 early_of(CONTEXT int row, int column) {
    float4 added = splat4(0.0f);
    if (row < 0 || column >= p.columns) return added;
    if (HAS(bias) && PAIRS == 0) added = LD_SOME(bias, p.first + column, p.columns - column);
    if (!HAS(residual)) return added;
    const int at = row * p.width + (p.first + column) / (4 / RESULTS);
    const float4 own = WHOLE_QUADS != 0 && PAIRS == 0 ? LD4(residual, at) : LD_SOME(residual, at, min(RESULTS, RESULTS_FROM(column)));
    return HAS(bias) ? added + own : own;
}

// Takes four columns of y, from a multiple of 4 on, to the result.
INLINE void finish(CONTEXT int row, int column, float4 y, float4 added) {
    if (row < 0 || column >= p.columns) return;
    const int own = (p.first + column) / (4 / RESULTS);
    if (PAIRS != 0) {
        if (HAS(bias)) y += LD_SOME(bias, p.first + column, p.columns - column);
        y = make4(silu(y.x) * y.y, silu(y.z) * y.w, 0.0f, 0.0f);
    }
    if (HAS_EARLY) y += added;
    if (HAS(rates) && own >= p.width) {
        const int first = own - p.width;
        const float4 own_rates = first < p.heads ? LD_SOME(rates, first, p.heads - first) : splat4(0.0f);
        const float4 steps = make4(softplus(y.x), softplus(y.y), softplus(y.z), softplus(y.w)), decays = own_rates * steps;
        const float4 strengths = STRENGTH == 2 ? steps : logistic4(y) * (STRENGTH == 1 ? 2.0f : 1.0f);
        EACH(i, 4) {
            if (first + i < min(p.heads, first + p.columns - column)) ST(g, row * p.heads + first + i, part4(decays, i));
            else if (i < p.columns - column) ST(beta, (row - 1) * p.heads + first + i, part4(strengths, i));
        }
        return;
    }
    if (!HAS(result)) return;
    int at = row * p.width + own;
    if (SECTIONS != 0) {
        const int start = own >= p.cut3 ? p.cut3 : own >= p.cut2 ? p.cut2 : own >= p.cut1 ? p.cut1 : 0;
        const int end = own < p.cut1 ? p.cut1 : own < p.cut2 ? p.cut2 : own < p.cut3 ? p.cut3 : p.width;
        at = p.rows * start + row * (end - start) + own - start;
    }
    if (WHOLE_QUADS == 0) {
        EACH(i, RESULTS) if (i < RESULTS_FROM(column)) ST(result, at + i, part4(y, i));
    } else if (PAIRS == 0) {
        ST4(result, at, y);
    } else if (result_type == TYPE_F32) {
        STW2(result, at, make_uint2(as_uint(y.x), as_uint(y.y)));
    } else {
        STW(result, at, pack2(result_type, y.x, y.y));
    }
}

INLINE float4 early_in_tile(CONTEXT Tile t, int m, int n) {
    return HAS_EARLY ? early_of(PASS result_row(PASS t, m), t.first_column + n) : splat4(0.0f);
}

INLINE void finish_in_tile(CONTEXT Tile t, int m, int n, float4 y, float4 added) {
    const int row = result_row(PASS t, m);
    finish(PASS row < 0 ? -1 : t.split * p.rows + row, t.first_column + n, y, added);
}
