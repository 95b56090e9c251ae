// Decays and the L2 norm.

#include "activations.h"
#include "rms.h"

#define LOG2_E 1.4426950408889634f
#define NORM_EPSILON 1e-6f
// exp of this is zero in float32. Vulkan does not promise that exp(-inf) is.
#define LOWEST_GATE (-128.0f)

// By bits, since a compiler may turn a comparison into a maximum, which loses NaN.
INLINE float floor_gate(float gate) {
    return as_uint(gate) - as_uint(LOWEST_GATE) <= 0xff800000u - as_uint(LOWEST_GATE) ? LOWEST_GATE : gate;
}
INLINE float4 floor_gates(float4 gate) { return make4(floor_gate(gate.x), floor_gate(gate.y), floor_gate(gate.z), floor_gate(gate.w)); }
INLINE float gate_exp(float gate) { return fast_exp2(floor_gate(gate) * LOG2_E); }

// exp(gate) as the sum of two floats. Near 1, a single float is off by up to 3e-8 in the same
// direction on every token, which a long memory adds up to more than the tolerance.
INLINE float2 decay_of(float gate) {
    if (!(fabs(gate) < 0.25f)) return make2(gate_exp(gate), 0.0f);
    float series = fma(gate, 1.0f / 5040.0f, 1.0f / 720.0f);
    series = fma(gate, fma(gate, fma(gate, series, 1.0f / 120.0f), 1.0f / 24.0f), 1.0f / 6.0f);
    return make2(1.0f, fma(gate * gate, fma(gate, series, 0.5f), gate));
}

// value * (high + low) + added, where `low` is 0 unless `high` is 1. The small terms are summed first: alone, a
// decay of a few last places would round the same way on every token.
INLINE float4 decayed(float4 value, float4 high, float4 low, float4 added) {
    float4 small = fma(value, low, added);
#ifdef GLSL
    // A compiler may reorder the sum, and `precise`, which forbids that, becomes a slow call in Metal. This mask
    // stands in the way, and is all ones, since `high` is not negative.
    small = as_float4(as_uint4(small) & (as_uint4(high) >> 31) - 1u);
#endif
    return fma(value, high, small);
}
INLINE float4 decayed_by(float4 value, float2 decay, float4 added) { return decayed(value, splat4(decay.x), splat4(decay.y), added); }

// 1 / sqrt(sum(x^2) + NORM_EPSILON), as rms_factors gives it.
INLINE float2 norm_factors(float squares, float shrunk_squares) { return rms_factors(squares, shrunk_squares, 1, NORM_EPSILON); }
