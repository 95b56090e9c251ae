// With norm_weight, x first goes through an RMS norm: its weight scales x, and its factor the sums.

#include "../include/rms.h"

INLINE float4 normed(CONTEXT float4 y, float squares, int start) {
    if (!HAS(norm_weight)) return y;
    float shrunk = 0.0f;
    if (rms_overflows(squares)) {
        NO_UNROLL for (int k = 0; k < p.depth; k += 8) EACH(i, 8) {
            const float value = k + i < p.depth ? LD(x, start + k + i) * RMS_SHRINK : 0.0f;
            shrunk = fma(value, value, shrunk);
        }
    }
    const float2 factors = rms_factors(squares, shrunk, p.depth, p.eps);
    return y * factors.x * factors.y;
}
