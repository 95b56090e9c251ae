// Applies the factor of an RMS norm over the row of x at `start`, given the sum of its squares.

#include "../include/rms.h"

INLINE float4 normed(CONTEXT float4 y, float squares, int start) {
    float shrunk = 0.0f;
    if (rms_overflows(squares)) {
        NO_UNROLL for (int k = 0; k < p.depth; k += 4) shrunk += rms_squares(LD_QUAD(x, start + k, p.depth - k)).y;
    }
    const float2 factors = rms_factors(squares, shrunk, p.depth, p.eps);
    return y * factors.x * factors.y;
}
