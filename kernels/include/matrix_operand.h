// a = matrix_operand(PASS c): an accumulator, rounded, as the A operand of the next product.
//
// It stays in registers where both lie the same way, and otherwise goes through the shared array
// `operand_tiles`, which the kernel declares with `matrix.OPERAND_TILES`.

#include "matrix.h"

INLINE MatrixA matrix_operand(CONTEXT MatrixC c) {
    MatrixA a;
    if (LAYOUT_DIGIT(8) == 0) {
        const int at = SUBGROUP_ID * TILE * TILE_QUADS;
        SUBGROUP_BARRIER();
        STORE_C(c, operand_tiles, at, TILE_QUADS);
        SUBGROUP_BARRIER();
        LOAD_A(a, operand_tiles, at, TILE_QUADS);
        return a;
    }
#ifdef GLSL
    UNROLL for (int e = 0; e < ELEMENTS; e++) OPERAND_ELEMENT(a, e) = Operand(ELEMENT(c, e));
#else
    a = make_uint4(matrix_pair(c, 0), matrix_pair(c, 2), matrix_pair(c, 4), matrix_pair(c, 6));
#endif
    return a;
}

// Makes an operand of the tile whose element e is `element`.
#define ROUND(element, operand)                  \
    {                                            \
        MatrixC tile = matrix_fill(0.0f);        \
        EACH_ELEMENT ELEMENT(tile, e) = element; \
        operand = matrix_operand(PASS tile);     \
    }
