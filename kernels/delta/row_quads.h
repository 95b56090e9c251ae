// The quad at `column` of the row that starts at element i. Past the row's `width` it has no meaning. Where
// rows are whole quads this needs no branch, so that several such loads are in flight together.

#include "../include/quads.h"

#define LD_IN_ROW(b, i, column, width) \
    (ALIGNED != 0 ? LD4(b, (i) + min(column, (width) - 4)) : LD_QUAD(b, (i) + (column), (width) - (column)))
