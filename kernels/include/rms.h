// The factor of an RMS norm. Where the squares overflow, those of x * RMS_SHRINK take their place.

#define RMS_SHRINK 8.271806125530277e-25f  // 2^-80

// Both kinds of squares. Small values do not count in the second, where they would be slow subnormals on a CPU.
INLINE float2 rms_squares(float4 values) {
    const float4 small = fmax(fabs(values), splat4(1e6f)) * RMS_SHRINK;
    return make2(dot(values, values), dot(small, small));
}

INLINE bool rms_overflows(float squares) { return squares > 1e37f; }

// 1 / sqrt(mean(x^2) + eps) as two factors, since it may itself be too small for a float.
INLINE float2 rms_factors(float squares, float shrunk_squares, int width, float eps) {
    if (rms_overflows(squares)) return make2(RMS_SHRINK, rsqrt(shrunk_squares / to_float(width)));
    return make2(1.0f, rsqrt(squares / to_float(width) + eps));
}
