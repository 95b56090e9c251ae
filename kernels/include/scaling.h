// Exact scaling into float16's range, so that matrix units can take values of any size.

// A power of two that brings `size` into [2^exponent, 2^(exponent + 1)), and its inverse.
INLINE float2 power_scaling(float size, int exponent) {
    const int shift = clamp(exponent + 127 - to_int((as_uint(size) >> 23) & 255u), -126, 126);
    return make2(as_float(to_uint(127 + shift) << 23), as_float(to_uint(127 - shift) << 23));
}

// The leading 11 bits; `value` minus these is exact, and a second float16 holds 11 more.
INLINE float leading_bits(float value) { return as_float(as_uint(value) & 0xffffe000u); }

// Rounds to float16's 11 significant bits, whatever the exponent. NaN stays NaN.
INLINE float half_precision(float value) {
    const float leading_power = as_float(as_uint(value) & 0xff800000u);
    return leading_bits(fma(leading_power, 1.0f / 2048.0f, value));
}
INLINE float4 half_precision4(float4 a) {
    return make4(half_precision(a.x), half_precision(a.y), half_precision(a.z), half_precision(a.w));
}
