// Vectors of 16 floats, for the kernels of CPU OpenCL.

#include "wide.h"

#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define PREFETCH(at) __builtin_prefetch((const void*)(size_t)(at), 0, 2)
#else
#define PREFETCH(at)
#endif

typedef union {
    float16 vector;
    float lanes[16];
} Lanes;

INLINE float sum16(float16 a) {
    const float8 b = a.lo + a.hi;
    const float4 c = b.lo + b.hi;
    return (c.x + c.z) + (c.y + c.w);
}

// Where either is NaN, the result is b.
INLINE float16 larger16(float16 a, float16 b) { return a > b ? a : b; }

// The largest power of two that is at most each element's magnitude.
INLINE float16 leading_power16(float16 a) { return as_float16(as_uint16(a) & 0x7f800000u); }

INLINE uint sum_of_bits16(float16 a) {
    const uint8 b = as_uint16(a).lo + as_uint16(a).hi;
    const uint4 c = b.lo + b.hi;
    return (c.x + c.z) + (c.y + c.w);
}

// 16 elements `step` apart, of which the first `valid` exist. The rest are 0.
INLINE float16 load16(__global const uchar* at, int type, long step, int valid) {
    if (step == 1 && valid >= 16) {
        if (type == TYPE_F32) return READ16((__global const float*)at);
        if (type == TYPE_F16) return READ_HALF16((__global const half*)at);
        if (type == TYPE_BF16) return as_float16(CONVERT16(uint, vload16(0, (__global const ushort*)at)) << 16);
        if (type == TYPE_I32) return CONVERT16(float, as_int16(READ16((__global const float*)at)));
        if (type == TYPE_U8) return CONVERT16(float, vload16(0, at));
        const int16 bytes = CONVERT16(int, vload16(0, (__global const char*)at)), code = bytes & 127;
        if (type == TYPE_I8) return CONVERT16(float, bytes);
        const int16 size = code < 8 ? as_int16(CONVERT16(float, code) * 0.001953125f) : (code << 20) + (120 << 23);
        return as_float16(size | (bytes & INT_MIN));
    }
    Lanes gathered = {0.0f};
    for (int i = 0; i < min(valid, 16); i++) gathered.lanes[i] = load1(at + i * step * TYPE_BYTES(type), type);
    return gathered.vector;
}

INLINE void store16(__global uchar* at, int type, int valid, float16 value) {
    if (valid < 16) {
        const Lanes parts = {value};
        for (int i = 0; i < valid; i++) store1(at + i * TYPE_BYTES(type), type, parts.lanes[i]);
    } else if (type == TYPE_F32) {
        WRITE16(value, (__global float*)at);
    } else if (type == TYPE_F16) {
        WRITE_HALF16(value, (__global half*)at);
    } else {
        const uint16 bits = as_uint16(value), rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
        vstore16(CONVERT16(ushort, value != value ? (uint16)(0x7fc0u) : rounded), 0, (__global ushort*)at);
    }
}

// How many lanes of vector n of a row exist; a constant where the row is whole vectors.
#define VALID(width, n) ((width) % 16 == 0 ? 16 : (width) - 16 * (n))
#define LD16(b, i, valid) load16(ADDRESS(b, i), b##_type, 1, valid)
#define ST16(b, i, valid, value) store16(ADDRESS(b, i), b##_type, valid, value)

// 2^power for a power from -125 to 125, good to 2e-7. PoCL's own is a library call for each vector.
INLINE float16 power_of_two16(float16 power) {
    const float16 shifted = power + 12582912.0f;  // 1.5 * 2^23: the low bits are now the nearest integer
    const float16 f = (power - (shifted - 12582912.0f)) * 0.6931471805599453f;
    const float16 tail = 1.0f / 24.0f + f * (1.0f / 120.0f + f * (1.0f / 720.0f));
    const float16 series = 1.0f + f * (1.0f + f * (0.5f + f * (1.0f / 6.0f + f * tail)));
    return series * as_float16((as_uint16(shifted) + 127u) << 23);
}

// Of 16 vectors, in place.
INLINE void transpose16(float16* rows) {
    float16 a[16], b[16];
    UNROLL for (int i = 0; i < 16; i++) a[i] = rows[i];
    UNROLL for (int round = 0; round < 4; round++) {
        UNROLL for (int i = 0; i < 8; i++) {
            b[i] = (float16)(a[2 * i].even, a[2 * i + 1].even);
            b[8 + i] = (float16)(a[2 * i].odd, a[2 * i + 1].odd);
        }
        UNROLL for (int i = 0; i < 16; i++) a[i] = b[i];
    }
    UNROLL for (int i = 0; i < 16; i++) rows[i] = a[i];
}

// Lane i is the sum of rows[i]. The 16 vectors are used up.
INLINE float16 sums16(float16* rows) {
    UNROLL for (int count = 8; count > 0; count /= 2) {
        UNROLL for (int i = 0; i < count; i++) {
            const float16 a = rows[2 * i], b = rows[2 * i + 1];
            rows[i] = (float16)(a.even, b.even) + (float16)(a.odd, b.odd);
        }
    }
    return rows[0];
}
