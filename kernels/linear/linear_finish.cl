// Ends a `linear` whose depth was split: adds up x [p.splits, p.rows, p.x_stride] and finishes as linear.h
// says. An invocation owns four columns.

#include "linear.h"

KERNEL {
    const int quads = p.x_stride / 4, row = GLOBAL_ID / quads, column = GLOBAL_ID % quads * 4;
    if (row >= p.rows) return;
    const float4 added = early_of(PASS row, column);
    float4 y = splat4(0.0f);
    for (int split = 0; split < p.splits; split++) y += LD4(x, (split * p.rows + row) * p.x_stride + column);
    finish(PASS row, column, y, added);
}
