// Finds how a device spreads a tile over a subgroup's lanes, which Vulkan leaves to the driver.
//
// places [2, TILE * TILE]: for each lane's each element, 16 * row + column; first for an accumulator,
// then for an A operand. A kind of tile with more or fewer than ELEMENTS a lane gets -1.
// The one work-group is one subgroup.

#include "../include/matrix.h"

KERNEL {
    for (int word = LOCAL_ID; word < TILE * TILE / 2; word += GROUP) {
        const int row = 2 * word / TILE, column = 2 * word % TILE;
        const float place = to_float(16 * row + column);
        QUAD_WORD(numbered, word / 4, word % 4) = pack_operands(place, place + 1.0f);
        QUAD_WORD(identity, word / 4, word % 4) = pack_operands(to_float(row == column), to_float(row == column + 1));
    }
    BARRIER();
    MatrixA a;
    MatrixB b;
    LOAD_A(a, numbered, 0, TILE_QUADS);
    LOAD_B(b, identity, 0, TILE_QUADS);
    MatrixC c = matrix_mad(a, b, matrix_fill(0.0f));
    UNROLL for (int e = 0; e < ELEMENTS; e++) {
#ifdef GLSL
        const float summed = SPREAD_EVENLY(c) ? ELEMENT(c, e) : -1.0f;
        const float operand = OPERAND_SPREAD_EVENLY(a) ? to_float(OPERAND_ELEMENT(a, e)) : -1.0f;
#else
        const float2 pair = unpack2(OPERAND_TYPE, e < 2 ? a.x : e < 4 ? a.y : e < 6 ? a.z : a.w);
        const float summed = ELEMENT(c, e), operand = e % 2 == 0 ? pair.x : pair.y;
#endif
        ST(places, LOCAL_ID * ELEMENTS + e, summed);
        ST(places, TILE * TILE + LOCAL_ID * ELEMENTS + e, operand);
    }
}
