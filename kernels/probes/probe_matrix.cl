// c += a b, `rounds` times over, on CHAINS independent tiles that stay in registers: the most that a
// device's matrix units do. A subgroup owns CHAINS tiles, and each lane stores one sum in result [items].

#include "../include/matrix.h"

KERNEL {
    // Varied operands draw the power that real ones do.
    for (int quad = LOCAL_ID; quad < TILE * TILE_QUADS; quad += GROUP) {
        const uint bits = to_uint(quad + 1) * 2654435761u;
        operands[quad] = (make_uint4(bits, bits * 3u, bits * 5u, bits * 7u) & 0x83ff83ffu) | 0x2c002c00u;
    }
    BARRIER();
    MatrixA a;
    MatrixB b;
    LOAD_A(a, operands, 0, TILE_QUADS);
    LOAD_B(b, operands, 0, TILE_QUADS);
    MatrixC c[CHAINS];
    UNROLL for (int i = 0; i < CHAINS; i++) c[i] = matrix_fill(to_float(i));
    for (int turn = 0; turn < p.rounds; turn++)
        UNROLL for (int i = 0; i < CHAINS; i++) c[i] = matrix_mad(a, b, c[i]);
    float sum = 0.0f;
    UNROLL for (int i = 0; i < CHAINS; i++)
        UNROLL for (int e = 0; e < ELEMENTS; e++) sum += ELEMENT(c[i], e);
    if (GLOBAL_ID < p.items) ST(result, GLOBAL_ID, sum);
}
