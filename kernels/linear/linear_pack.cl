// Rearranges rows of one of ggml's formats into those that weights.h reads, with no weight changed.
//
//   blocks [rows, p.source_stride] in 16-bit halves     result [rows, p.words]
//
// The scalars are the fields of `Layout` (layout.py) and of `Source` (formats.py), so that one compiled kernel
// serves every format. Places in a block are in bytes. A work-group is one team, and owns a row.

#include "../include/team.h"
#include "layouts.h"

// The values of p.packing.
#define SIX_BIT_PAIRS 1
#define SIX_BIT_SIGNED 2
#define SIX_BIT_SINGLES 3

INLINE uint half_at(CONTEXT int at) { return LDB(blocks, GROUP_ID * p.source_stride + (at >> 1)); }
INLINE uint word_at(CONTEXT int at) { return half_at(PASS at) | half_at(PASS at + 2) << 16; }
INLINE uint byte_at(CONTEXT int at) { return half_at(PASS at) >> (8 * (at & 1)) & 255u; }

// A block has one item, or eight.
#define IS_WIDE (p.halves != 0)
#define BLOCK_OF(item) ((IS_WIDE ? (item) >> 3 : (item)) * p.block_bytes)
#define WITHIN(item) (IS_WIDE ? (item) & 7 : 0)

// Word `index` of the row's plane of `bits` bits, which a block has from `at` on in runs of `run` bytes.
INLINE uint plane_word(CONTEXT int index, int bits, int at, int run) {
    const int item = index / bits, start = BLOCK_OF(item) + at, across = max(run / 4, 1), fields = 8 / bits;
    uint word = 0u;
    NO_UNROLL for (int field = 0; field < fields; field++) {
        const int quad = 8 * WITHIN(item) + field * bits + (index & (bits - 1)), line = quad / across;
        const uint codes = run == 0 ? (word_at(PASS start) >> (4 * quad) & 15u) * 0x00204081u
                                    : word_at(PASS start + (line * bits >> 3) * run + 4 * (quad & (across - 1))) >> (line * bits & 7);
        word |= (codes & ((1u << bits) - 1u) * 0x01010101u) << (bits * field);
    }
    return bits == 8 ? word ^ 0x80808080u : word;
}

// The 16 bits that scale an item.
INLINE uint item_scales(CONTEXT int item) {
    const int at = BLOCK_OF(item) + p.scales_at, i = WITHIN(item);
    if (p.packing == SIX_BIT_SINGLES) {
        return ((word_at(PASS at + 2) >> (4 * i) & 15u) | (half_at(PASS at) >> (2 * i) & 3u) << 4) - 32u & 255u;
    }
    if (p.packing == SIX_BIT_SIGNED) {
        const uint low = half_at(PASS at + 2 * (i & 3)) >> (4 * (i >> 2)) & 0x0f0fu, high = half_at(PASS at + 8 + 2 * (i & 1)) >> (i & 6) & 0x0303u;
        return ((low | high << 4 | 0x8080u) - 0x2020u) ^ 0x8080u;
    }
    if (p.packing != SIX_BIT_PAIRS) return half_at(PASS at + 2 * i);
    const uint pair = byte_at(PASS at + (i & 3)) | byte_at(PASS at + 4 + (i & 3)) << 8, rest = byte_at(PASS at + 8 + (i & 3));
    return i < 4 ? pair & 0x3f3fu : (pair >> 2 & 0x3030u) | ((rest | rest << 4) & 0x0f0fu);
}

KERNEL {
    const int items = p.depth / 32, high = items * p.low, scales = high + items * p.high;
    const int halves = scales + (p.scales == HALF_SCALE_AND_OFFSET ? items : (items + 1) / 2), end = halves + (IS_WIDE ? items / 8 : 0);
    uint largest = 0u;  // the upper 16 bits of the largest float, or the largest float16 scale
    NO_UNROLL for (int i = LOCAL_ID; i < p.words - p.has_units; i += GROUP) {
        uint word = 0u;
        if (p.low == 0) {
            if (2 * i < p.source_stride) word = half_at(PASS 4 * i);
            if (2 * i + 1 < p.source_stride) word |= half_at(PASS 4 * i + 2) << 16;
        } else if (i < scales) {
            const bool is_low = i < high;
            word = plane_word(PASS is_low ? i : i - high, is_low ? p.low : p.high, is_low ? p.low_at : p.high_at, is_low ? p.low_run : p.high_run);
        } else if (i < halves && p.scales == HALF_SCALE_AND_OFFSET) {
            word = word_at(PASS BLOCK_OF(i - scales));
        } else if (i < halves) {
            const int item = 2 * (i - scales);
            word = item_scales(PASS item) | (item + 1 < items ? item_scales(PASS item + 1) << 16 : 0u);
        } else if (i < end) {
            const int at = (i - halves) * p.block_bytes + p.halves_at;
            word = p.halves == 2 ? word_at(PASS at) : half_at(PASS at);
        }
        STW(result, GROUP_ID * p.words + i, word);
        if (p.low == 0 || i >= (IS_WIDE ? halves : scales)) largest = max(largest, max(word >> 16 & 0x7fffu, p.block_bytes == 4 ? 0u : word & 0x7fffu));
    }
    largest = to_uint(team_max(make2(to_float(largest), 0.0f)).x);
    const uint bound = p.low == 0 ? largest << 16 : as_uint(unpack_halves(largest).x * (IS_WIDE ? 8192.0f : 256.0f));
    if (LOCAL_ID == 0 && p.has_units != 0) STW(result, (GROUP_ID + 1) * p.words - 1, to_uint(clamp(to_int(bound >> 23) - 14, 1, 241)) << 23);
}
