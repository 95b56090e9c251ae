// As linear_pack.cl, for the formats with a codebook or with 4-bit floats. p.table and p.scales tell which.
//
//   blocks [rows, p.source_stride] in bytes     result [rows, p.words]     factors [rows], for NVFP4; 1 if absent
//
// A work-group is one team, and owns a row.

#include "../include/team.h"
#include "layouts.h"

#define HAS_CODEBOOK (p.table >= IQ1)
#define IS_IQ1_M (p.table == IQ1 && p.scales == TWO_ODD_NIBBLES)
#define LARGEST_MULTIPLE 2048.0f  // of a block's scale, that a weight can be

INLINE uint byte_at(CONTEXT int at) { return LDB(blocks, GROUP_ID * p.source_stride + at); }
INLINE uint half_at(CONTEXT int at) { return byte_at(PASS at) | byte_at(PASS at + 1) << 8; }
INLINE uint word_at(CONTEXT int at) { return half_at(PASS at) | half_at(PASS at + 2) << 16; }
// Number n of those of 1, 2 or 4 bits that start at a byte.
INLINE uint field_at(CONTEXT int at, int bits, int n) { return byte_at(PASS at + n * bits / 8) >> (n * bits % 8) & (1u << bits) - 1u; }

// The row's index n, with its extra bits. A block has 32 or 64 of them.
INLINE uint index_of(CONTEXT int n) {
    const int at = n / (32 * p.low) * p.block_bytes, i = n % (32 * p.low);
    if (IS_IQ1_M) return byte_at(PASS at + i) | field_at(PASS at + 32, 4, i) << 8;
    if (p.table == IQ2_XXS) return byte_at(PASS at + 2 + i / 4 * 8 + i % 4);
    if (p.table == IQ2_XS) return half_at(PASS at + 2 + 2 * i) & 511u;
    const uint low = byte_at(PASS at + 2 + i);
    if (p.table == IQ3_XXS) return low;
    if (p.table != IQ1) return low | field_at(PASS at + 66, p.extra_bits, i) << 8;
    const uint extras = half_at(PASS at + 34 + i / 4 * 2);
    return low | (extras >> (i % 4 * 3) & 7u) << 8 | extras >> 15 << 11;
}

// In the XXS formats, the word with an item's signs and its scale.
INLINE uint item_word(CONTEXT int item) {
    return word_at(PASS item / 8 * p.block_bytes + (p.table == IQ2_XXS ? 6 + item % 8 * 8 : 66 + item % 8 * 4));
}

// The signs of the row's weights 8 n to 8 n + 7. Where seven are stored, the last makes their number even.
INLINE uint signs_of(CONTEXT int n) {
    const int at = n / 32 * p.block_bytes, i = n % 32;
    if (p.table == IQ2_S || p.table == IQ3_S) return byte_at(PASS at + (p.table == IQ2_S ? 34 : 74) + i);
    const uint seven = p.table == IQ2_XS ? half_at(PASS at + 2 + 2 * i) >> 9 : item_word(PASS n / 4) >> (n % 4 * 7) & 127u;
    return seven | (0x6996u >> ((seven ^ seven >> 4) & 15u) & 1u) << 7;
}

// The row's scale n: a nibble with a codebook, and else a byte.
INLINE uint scale_of(CONTEXT int n) {
    if (p.scales == EXPONENT) return n < p.depth / 32 ? byte_at(PASS n * p.block_bytes) : 0u;
    if (p.scales == TWO_FLOAT8) return byte_at(PASS n / 4 * p.block_bytes + n % 4);
    const int at = n / (2 * p.scale_bits) * p.block_bytes, i = n % (2 * p.scale_bits);
    if (IS_IQ1_M) return half_at(PASS at + 48 + i / 4 * 2) >> (i % 4 * 3) & 7u;
    if (p.table == IQ1) return half_at(PASS at + 34 + 2 * i) >> 12 & 7u;
    if (p.table == IQ2_XXS || p.table == IQ3_XXS) return item_word(PASS n) >> 28;
    return field_at(PASS at + (p.table == IQ2_XS ? 66 : p.table == IQ2_S ? 74 : 106), 4, i);
}

// The bits of a block's float16 scale.
INLINE uint block_scale(CONTEXT int block) {
    if (!IS_IQ1_M) return half_at(PASS block * p.block_bytes);
    uint bits = 0u;
    NO_UNROLL for (int i = 0; i < 4; i++) bits |= half_at(PASS block * p.block_bytes + 48 + 2 * i) >> 12 << (4 * i);
    return bits;
}

// Word i of the plane of 4-bit floats. Its bytes pair weights that are 16 apart, and NVFP4's those 8 apart.
INLINE uint float4_word(CONTEXT int i) {
    if (p.scales == EXPONENT) return word_at(PASS i / 4 * p.block_bytes + 1 + i % 4 * 4);
    const int at = i / 8 * p.block_bytes + 4 + i / 4 % 2 * 16 + i % 2 * 4, shift = i / 2 % 2 * 4;
    return (word_at(PASS at) >> shift & 0x0f0f0f0fu) | (word_at(PASS at + 8) >> shift & 0x0f0f0f0fu) << 4;
}

INLINE uint sign_word(CONTEXT int item) {
    uint word = 0u;
    NO_UNROLL for (int n = 0; n < 4; n++) {
        const uint signs = signs_of(PASS 4 * item + n);
        word |= (((signs & 15u) * 0x00204081u & 0x01010101u) | ((signs >> 4) * 0x00204081u & 0x01010101u) << 1) << (2 * n);
    }
    return word;
}

KERNEL {
    const int items = p.depth / 32, high = items * p.low, extras = high + items * p.high, scales = extras + high * p.extra_bits / 8;
    const int blocks_at = scales + (items * p.scale_bits + 31) / 32;
    const int end = blocks_at + (HAS_CODEBOOK ? items / 8 : p.scales == TWO_FLOAT8 ? 1 : 0), scale_width = HAS_CODEBOOK ? 4 : 8;
    const float factor = HAS(factors) ? LD(factors, GROUP_ID) : 1.0f;
    float largest = 0.0f;  // of the scales, or of their exponents
    uint last = 0u;
    NO_UNROLL for (int i = LOCAL_ID; i < p.words; i += GROUP) {
        uint word = 0u;
        if (i < high && !HAS_CODEBOOK) {
            word = float4_word(PASS i);
        } else if (i < high) {
            NO_UNROLL for (int n = 0; n < 4; n++) word |= (index_of(PASS 4 * i + n) & 255u) << (8 * n);
        } else if (i < extras) {
            word = sign_word(PASS i - high);
        } else if (i < scales) {
            NO_UNROLL for (int bit = 0; bit < 32; bit += p.extra_bits) word |= index_of(PASS (32 * (i - extras) + bit) / p.extra_bits) >> 8 << bit;
        } else if (i < blocks_at) {
            NO_UNROLL for (int bit = 0; bit < 32; bit += scale_width) {
                const uint scale = scale_of(PASS (32 * (i - scales) + bit) / scale_width);
                word |= scale << bit;
                if (!HAS_CODEBOOK) largest = fmax(largest, p.scales == EXPONENT ? to_float(scale) : float8_half(scale));
            }
        } else if (i < end) {
            word = HAS_CODEBOOK ? block_scale(PASS i - blocks_at) : as_uint(factor);
            if (HAS_CODEBOOK) largest = fmax(largest, to_float(word & 0x7fffu));
        }
        if (i < p.words - 1) STW(result, GROUP_ID * p.words + i, word);
        last = word;
    }
    largest = team_max(make2(largest, 0.0f)).x;
    const float bound = HAS_CODEBOOK ? unpack_halves(to_uint(largest)).x * LARGEST_MULTIPLE : largest * fabs(factor) * 12.0f;
    const int exponent = p.scales == EXPONENT ? to_int(largest) + 2 : to_int(as_uint(bound) >> 23);
    if (LOCAL_ID == (p.words - 1) % GROUP) STW(result, (GROUP_ID + 1) * p.words - 1, last | to_uint(clamp(exponent - 14, 1, 241)) << 23);
}
