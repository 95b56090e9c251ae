// What the kernels of `linear` share:  result = x weight^T + bias + residual,  or with PAIRS
//   result[j] = silu(y[2 j]) y[2 j + 1] + residual[j],  where y = x weight^T + bias.
//
//   x       [p.rows, p.depth], p.x_stride apart       weight  p.columns rows, as in weights.h
//   result, residual  rows p.result_stride apart
//   routes  [tiles, 1 + ROWS], if given: each tile's expert, and its rows of result or -1. The expert
//           has its own p.columns rows of weight, and a result row r is made from row r / p.share of x.
//
// A work-group owns a tile of ROWS rows and COLUMNS columns of y, and one of p.splits stretches of
// p.stretch along the depth. Each stretch has its own p.rows rows of result, which linear_finish adds up.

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
    const int rest = GROUP_ID / p.tiles;
    Tile t;
    t.index = GROUP_ID % p.tiles;
    t.split = rest % p.splits;
    t.first_column = rest / p.splits * COLUMNS;
    const int expert = HAS(routes) ? LDI(routes, t.index * (1 + ROWS)) - p.first_expert : 0;
    t.first_weight = expert < 0 || expert >= p.experts ? -1 : expert * p.columns;
    return t;
}

// The tile's row m in result, or -1.
INLINE int result_row(CONTEXT Tile t, int m) {
    if (HAS(routes)) return LDI(routes, t.index * (1 + ROWS) + 1 + m);
    return t.index * ROWS + m < p.rows ? t.index * ROWS + m : -1;
}

// Where that row starts in x. One that does not exist reads the first, and is never stored.
INLINE int x_start(CONTEXT Tile t, int m) {
    const int row = max(result_row(PASS t, m), 0);
    return (HAS(routes) ? row / p.share : row) * p.x_stride;
}

INLINE int weight_row(CONTEXT Tile t, int n) { return t.first_weight + min(t.first_column + n, p.columns - 1); }

#define LD_SOME(b, i, n) make4(LD(b, i), (n) > 1 ? LD(b, (i) + 1) : 0.0f, (n) > 2 ? LD(b, (i) + 2) : 0.0f, (n) > 3 ? LD(b, (i) + 3) : 0.0f)

// Takes four columns of y, from a multiple of 4 on, to the result.
INLINE void finish(CONTEXT int row, int column, float4 y) {
    const int left = p.columns - column;
    if (left <= 0) return;
    if (HAS(bias)) y += LD_SOME(bias, column, left);
    if (PAIRS != 0) y = make4(y.x * logistic(y.x) * y.y, y.z * logistic(y.z) * y.w, 0.0f, 0.0f);
    const int width = PAIRS != 0 ? 2 : 4, count = min(width, PAIRS != 0 ? left / 2 : left);
    const int at = row * p.result_stride + (PAIRS != 0 ? column / 2 : column);
    const bool is_whole = count == width && ((p.result_at | p.residual_at | p.result_stride) & (width - 1)) == 0;
    if (HAS(residual)) y += is_whole && PAIRS == 0 ? LD4(residual, at) : LD_SOME(residual, at, count);
    if (!is_whole) {
        EACH(i, width) if (i < count) ST(result, at + i, part4(y, i));
    } else if (PAIRS == 0) {
        ST4(result, at, y);
    } else if (result_type == TYPE_F32) {
        STW2(result, at, make_uint2(as_uint(y.x), as_uint(y.y)));
    } else {
        STW(result, at, pack2(result_type, y.x, y.y));
    }
}

INLINE void finish_in_tile(CONTEXT Tile t, int m, int n, float4 y) {
    const int row = result_row(PASS t, m);
    if (row >= 0) finish(PASS t.split * p.rows + row, t.first_column + n, y);
}
