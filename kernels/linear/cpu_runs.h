// Reads quantised weights (weights.h) in runs of 8 items, for integer products on a CPU.
// Lane i of every vector belongs to the run's item i, so a vector of scales needs no shuffle.

#include "cpu_weights.h"

#define RUN_ITEMS 8

#if defined(__clang__) && defined(__AVX2__)
typedef char __attribute__((__ext_vector_type__(32))) Bytes32;

// Has a vector in a register at this point. LLVM would otherwise merge shuffles into many more, and reorder sums
// until they spill.
#define SETTLE(vector) __asm__("" : "+x"(vector))

// In each lane, the products of the two signed 16-bit halves, added up.
INLINE int8 dot_pairs(uint8 a, uint8 b) { return __builtin_ia32_pmaddwd256(as_short16(a), as_short16(b)); }

// The level of each byte's code.
INLINE uint8 levels_of_bytes(uint8 codes) {
    const uint4 table = (uint4)(LEVEL_WORD(0u), LEVEL_WORD(4u), LEVEL_WORD(8u), LEVEL_WORD(12u));
    const Bytes32 twice = __builtin_astype((uint8)(table, table), Bytes32);
    return __builtin_astype(__builtin_ia32_pshufb256(twice, __builtin_astype(codes, Bytes32)), uint8);
}
#else
#define SETTLE(vector)

INLINE int8 dot_pairs(uint8 a, uint8 b) {
    return (as_int8(a << 16) >> 16) * (as_int8(b << 16) >> 16) + (as_int8(a) >> 16) * (as_int8(b) >> 16);
}

INLINE uint8 levels_of_bytes(uint8 codes) {
    const uint16 halves = (uint16)(codes, codes >> 16);
    const uint16 levels = as_uint16(levels16(as_int16(halves & 15u)) | levels16(as_int16(halves >> 8 & 15u)) << 8);
    return levels.lo | levels.hi << 16;
}
#endif

// Lane i of out[j] is word j of given[i].
INLINE void words_by_item(const uint4* given, uint8* out) {
    uint8 rows[4];
    EACH(i, 4) {
        rows[i] = (uint8)(given[i], given[4 + i]);
        SETTLE(rows[i]);
    }
    EACH(j, 2) {
        uint8 a = j == 0 ? (uint8)(rows[0].s01, rows[1].s01, rows[0].s45, rows[1].s45) : (uint8)(rows[0].s23, rows[1].s23, rows[0].s67, rows[1].s67);
        uint8 b = j == 0 ? (uint8)(rows[2].s01, rows[3].s01, rows[2].s45, rows[3].s45) : (uint8)(rows[2].s23, rows[3].s23, rows[2].s67, rows[3].s67);
        SETTLE(a);
        SETTLE(b);
        out[2 * j] = (uint8)(a.s02, b.s02, a.s46, b.s46);
        out[2 * j + 1] = (uint8)(a.s13, b.s13, a.s57, b.s57);
    }
    EACH(j, 4) SETTLE(out[j]);
}

// The `bits` words that each item of a run has in a plane.
INLINE void load_plane(__global const uchar* plane, int bits, uint8* words) {
    __global const uint* at = (__global const uint*)plane;
    if (bits == 1) words[0] = vload8(0, at);
    if (bits == 2) {
        const uint16 pairs = as_uint16(READ16((__global const float*)at));
        words[0] = pairs.even;
        words[1] = pairs.odd;
        EACH(j, 2) SETTLE(words[j]);
    }
    EACH(part, bits / 4) {
        uint4 given[RUN_ITEMS];
        EACH(i, RUN_ITEMS) given[i] = ((__global const uint4*)at)[bits / 4 * i + part];
        words_by_item(given, words + 4 * part);
    }
}

typedef struct {
    uint8 low[8], high[2];  // with a codebook: high[0] has the signs, and high[1] the extra bits
    float8 scales[2], offsets[2];  // of each side: the first and the second 16 weights of an item
} Run;

// The 4, 8 or 16 bits that each item of a run has, from item `first` on.
INLINE uint8 load_fields(__global const uchar* at, int bits, size_t first) {
    if (bits == 4) return (uint8)(((__global const uint*)at)[first / 8]) >> (uint8)(0, 4, 8, 12, 16, 20, 24, 28) & 15u;
    return bits == 8 ? convert_uint8(vload8(0, at + first)) : convert_uint8(vload8(0, (__global const ushort*)at + first));
}

// As `scaling_of`, for the formats with a codebook or with 4-bit floats.
INLINE void load_small_scalings(__global const uchar* at, size_t items, size_t first, Run* run) {
    const uint8 own = load_fields(at, 32 >> SCALES_SHIFT, first);
    __global const uint* blocks = (__global const uint*)at + (items >> SCALES_SHIFT);
    EACH(side, 2) {
        const uint8 bits = own >> (SCALED_IN_HALVES ? side * (16 >> SCALES_SHIFT) : 0);
        if (SCALES == EXPONENT) {
            run->scales[side] = as_float8(bits < 2u ? 0x200000u + (bits << 21) : bits - 1u << 23);
        } else if (SCALES == TWO_FLOAT8) {
            const float8 normal = as_float8(((bits & 127u) << 20) + (119u << 23)), tiny = convert_float8(bits & 7u) * 0x1p-10f;
            run->scales[side] = ((bits & 255u) == 127u ? (float8)(0.0f) : (bits & 127u) < 8u ? tiny : normal) * as_float(*blocks);
        } else {
            run->scales[side] = unpack_halves(blocks[first / 8]).x / SCALE_DIVISOR * convert_float8(as_int8(bits << 1 & 30u | 1u));
        }
    }
}

INLINE void load_scalings(__global const uchar* at, size_t items, size_t first, Run* run) {
    __global const half* halves = (__global const half*)at;
    if (TABLE > IQ4) {
        load_small_scalings(at, items, first, run);
        return;
    }
    if (SCALES == HALF_SCALE) {
        run->scales[0] = run->scales[1] = vload_half8(0, halves + first);
        return;
    }
    if (SCALES == HALF_SCALE_AND_OFFSET) {
        const float8 a = vload_half8(0, halves + 2 * first), b = vload_half8(1, halves + 2 * first);
        run->scales[0] = run->scales[1] = (float8)(a.even, b.even);
        run->offsets[0] = run->offsets[1] = (float8)(a.odd, b.odd);
        return;
    }
    // The last two of these are the run's. PoCL would convert fewer than eight one by one.
    const float8 outer = vload_half8(0, halves + items + first / 4 - 6);
    const int8 own = convert_int8(vload8(0, (__global const short*)at + first));
    EACH(side, 2) {
        const int8 bits = SCALED_IN_HALVES && side == 1 ? own >> 8 : own << 24 >> 24;
        run->scales[side] = outer.s6 * convert_float8(SCALES == TWO_NIBBLE_PAIRS ? bits & 15 : bits);
        run->offsets[side] = -outer.s7 * convert_float8(SCALES == TWO_NIBBLE_PAIRS ? bits >> 4 & 15 : own >> 8 & 255);
    }
}

// The run from item `first` on, of a row of that many items.
INLINE void load_run(__global const uchar* row, size_t items, size_t first, Run* run) {
    load_plane(row + 4 * LOW * first, LOW, run->low);
    load_plane(row + 4 * LOW * items + 4 * HIGH * first, HIGH, run->high);
    if (EXTRA_BITS != 0) run->high[1] = load_fields(row + 4 * (LOW + HIGH) * items, ITEM_EXTRA_BITS, first);
    load_scalings(row + 4 * (LOW + HIGH) * items + items * ITEM_EXTRA_BITS / 8, items, first, run);
}

INLINE void prefetch_run(__global const uchar* row, size_t items, size_t first) {
    EACH(line, (LOW + 1) / 2) PREFETCH(row + 4 * LOW * first + 64 * line);
    if (HIGH != 0) PREFETCH(row + 4 * LOW * items + 4 * HIGH * first);
    PREFETCH(row + 4 * (LOW + HIGH) * items + (4 * first >> SCALES_SHIFT));
}

// Quad q of each item, as bytes that are ZERO too large. It is `item_bytes` for a run.
INLINE uint8 run_bytes(CONTEXT const Run* run, int q) {
    if (HAS_CODEBOOK) {
        __global const uint* book = (__global const uint*)ADDRESS(codebook, 0);
        const uint8 extras = EXTRA_BITS != 0 ? run->high[1] : (uint8)(0u), at = ENTRY_OF(run->low[INDEX_OF(q) / 4], extras, q);
        const uint8 words = (uint8)(book[at.s0], book[at.s1], book[at.s2], book[at.s3], book[at.s4], book[at.s5], book[at.s6], book[at.s7]);
        return TABLE == IQ1 ? IQ1_BYTES(words, extras, q) : SIGNED_BYTES(words, PLANE_QUAD(run->high[0], 1, q));
    }
    const int high = HIGH != 0 ? HIGH : 1;
    uint8 bytes = PLANE_QUAD(run->low[q % LOW], LOW, q);
    if (HIGH != 0) bytes |= PLANE_QUAD(run->high[q % high], high, q) << LOW;
    return TABLE != 0 ? levels_of_bytes(bytes) : bytes;
}
