// The counterparts, by columns, of what matrix.h does by rows.
//
//   LOAD_A_T(a, array, at, stride)    a[i][k] is row k, element i
//   COLUMN_SLOT(e)                    the lane's first element in the same column: indexes per-column values
//   column_sum(x)                     over the lanes that share this lane's columns

#include "matrix.h"

#ifndef GLSL
#define LOAD_A_T(a, array, at, stride) a = load_blocks(SHARED_ADDRESS(array, at), stride, true, true)
#elif defined(HAS_PIECES)
#define LOAD_A_T(a, array, at, stride) LOAD_PIECES_T(a, array, at, stride, PIECE_M, PIECE_K)
#else
#define LOAD_A_T LOAD_B_T
#endif

#define COLUMN_SLOT(e) ((e) & ~ROW_BITS)

INLINE float column_sum(float x) {
    UNROLL for (int mask = 1; mask < SUBGROUP; mask *= 2)
        if ((ELEMENTS * mask & ROW_BITS) != 0) x += shuffle_xor(x, mask);
    return x;
}
