// Activations, to float32's precision on every driver.

INLINE float logistic(float x) {
    const float small = fast_exp2(-1.4426950408889634f * fabs(x));
    return (x < 0.0f ? small : 1.0f) * fast_recip(1.0f + small);
}

INLINE float4 logistic4(float4 x) { return make4(logistic(x.x), logistic(x.y), logistic(x.z), logistic(x.w)); }

INLINE float silu(float x) { return x * logistic(x); }
INLINE float4 silu4(float4 x) { return x * logistic4(x); }

// log(1 + x) for x from -0.5 to 1, as 2 atanh(z). Vulkan's log has no relative accuracy near 1.
INLINE float log_one_plus(float x) {
    const float z = x / (2.0f + x), s = z * z;
    const float tail = 1.0f / 7.0f + s * (1.0f / 9.0f + s * (1.0f / 11.0f + s * (1.0f / 13.0f)));
    return 2.0f * z * (1.0f + s * (1.0f / 3.0f + s * (0.2f + s * tail)));
}

INLINE float softplus(float x) { return fmax(x, 0.0f) + log_one_plus(exp(-fabs(x))); }
