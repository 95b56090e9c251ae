// Decays, the L2 norm and SiLU.

#define LOG2_E 1.4426950408889634f
#define NORM_EPSILON 1e-6f
// exp of this is zero in float32. Vulkan does not promise that exp(-inf) is.
#define LOWEST_GATE (-128.0f)

INLINE float floor_gate(float gate) { return gate < LOWEST_GATE ? LOWEST_GATE : gate; }
INLINE float gate_exp(float gate) { return fast_exp2(floor_gate(gate) * LOG2_E); }

// exp(gate) as the sum of two floats. Near 1, a single float is off by up to 3e-8 in the same
// direction on every token, which a long memory adds up to more than the tolerance.
INLINE float2 decay_of(float gate) {
    if (!(fabs(gate) < 0.25f)) return make2(gate_exp(gate), 0.0f);
    float series = fma(gate, 1.0f / 5040.0f, 1.0f / 720.0f);
    series = fma(gate, fma(gate, fma(gate, series, 1.0f / 120.0f), 1.0f / 24.0f), 1.0f / 6.0f);
    return make2(1.0f, fma(gate * gate, fma(gate, series, 0.5f), gate));
}

// `low` is 0 unless `high` is 1. A GLSL compiler may add the two first, and `precise`, which forbids that,
// becomes a slow call in Metal. So there the product with 1 is a mask.
INLINE float4 decayed(float4 value, float4 high, float4 low) {
#ifdef GLSL
    const bvec4 is_near = equal(high, splat4(1.0f));
    return fma(value, mix(high, low, is_near), as_float4(as_uint4(value) & (0u - uvec4(is_near))));
#else
    return fma(value, low, value * high);
#endif
}
INLINE float4 decayed_by(float4 value, float2 decay) { return decayed(value, splat4(decay.x), splat4(decay.y)); }

INLINE float silu(float y) { return y * fast_recip(1.0f + fast_exp2(fmin(-y * LOG2_E, 125.0f))); }
INLINE float4 silu4(float4 y) { return make4(silu(y.x), silu(y.y), silu(y.z), silu(y.w)); }
