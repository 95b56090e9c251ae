// Element types and their conversions, the same in both languages.
//
// A buffer `x` has the compile-time constant x_type, and is addressed in its own elements:
//   HAS(x)                        whether it was given; an absent buffer must not be touched
//   LD(x, i), ST(x, i, v)         one element as a float; ST takes float32, float16 and bfloat16
//   LD4(x, i), ST4(x, i, v)       four as a float4; i must be a multiple of 4
//   LDI(x, i)                     one element of an integer type, as an int
//   LDB(x, i), STB(x, i, bits)    one element's bits, in the low end of a uint
//   LDW, LDW2, LDW4, STW, ...     the 4, 8 or 16 raw bytes from element i on, aligned to that size
//   LDW4_PAST(x, i, n), STW_PAST  the same, n times their size further. Those that share i work out its address once.
// Alignment counts from the start of the buffer, not from the start of the bound slice.

#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)

#define TYPE_F32 1
#define TYPE_I32 2
#define TYPE_F16 3
#define TYPE_BF16 4
#define TYPE_I8 5
#define TYPE_U8 6
#define TYPE_FP8 7

#define HAS(x) (x##_type != 0)
#define TYPE_BYTES(type) ((type) <= TYPE_I32 ? 4 : (type) <= TYPE_BF16 ? 2 : 1)

#define NOT_A_NUMBER as_float(0x7fc00000u)
// By its bits, since Vulkan lets a compiler assume that there is no NaN.
INLINE bool is_finite(float x) { return (as_uint(x) & 0x7fffffffu) < 0x7f800000u; }

// Two 16-bit floats in one word, the first in the low half.
INLINE float2 unpack2(int type, uint word) {
    if (type == TYPE_F16) return unpack_halves(word);
    return make2(as_float(word << 16), as_float(word & 0xffff0000u));
}

INLINE uint bfloat_bits(float value) {
    const uint bits = as_uint(value);
    if ((bits & 0x7fffffffu) > 0x7f800000u) return 0x7fc0u;
    return (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
}

INLINE uint pack2(int type, float first, float second) {
    if (type == TYPE_F16) return pack_halves(first, second);
    return bfloat_bits(first) | (bfloat_bits(second) << 16);
}

INLINE float4 unpack4(int type, uint2 words) {
    const float2 low = unpack2(type, words.x), high = unpack2(type, words.y);
    return make4(low.x, low.y, high.x, high.y);
}

INLINE uint2 pack4(int type, float4 value) {
    return make_uint2(pack2(type, value.x, value.y), pack2(type, value.z, value.w));
}

// The low byte of a word as int8, uint8 or e4m3. The e4m3 code for NaN reads as 480.
INLINE float unpack_byte(int type, uint word) {
    if (type == TYPE_I8) return to_float(to_int(word << 24) >> 24);
    if (type == TYPE_U8) return to_float(word & 255u);
    const uint code = word & 127u;
    const float size = code < 8u ? to_float(code) * 0.001953125f : as_float((code << 20) + (120u << 23));
    return (word & 128u) != 0u ? -size : size;
}

INLINE float4 unpack_bytes(int type, uint word) {
    return make4(unpack_byte(type, word), unpack_byte(type, word >> 8), unpack_byte(type, word >> 16),
                 unpack_byte(type, word >> 24));
}
