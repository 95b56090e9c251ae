// A unit is a float32 at the end of a row of x (with X_UNITS) or of weights (with WEIGHT_UNITS), which
// multiplies that row. It keeps the row itself within float16's range.

#include "linear.h"

INLINE float weight_unit(CONTEXT int row) {
    if (WEIGHT_UNITS == 0) return 1.0f;
    const uint word = LDW(weight, (row + 1) * p.weight_stride - 4 / TYPE_BYTES(weight_type));
    return as_float(HAS_CODEBOOK ? word & 0xffff0000u : word);
}

// The units of weights are powers of two.
INLINE float inverse_of_unit(float unit) { return as_float(0x7f000000u - as_uint(unit)); }

// What brings a row of weights into float16's range.
INLINE float weight_factor(CONTEXT int row) { return inverse_of_unit(weight_unit(PASS row)); }

// Puts the units of the tile's rows, and then of its columns, at the start of `stage`.
INLINE void share_units(CONTEXT Tile t) {
    for (int i = LOCAL_ID; i < ROWS + COLUMNS; i += GROUP) {
        float unit = 1.0f;
        if (i >= ROWS) unit = weight_unit(PASS weight_row(PASS t, i - ROWS));
        else if (X_UNITS != 0) unit = as_float(LDW(x, x_start(PASS t, i) + p.x_stride - 2));
        QUAD_WORD(stage, 0, i) = as_uint(unit);
    }
}
