// What the two halves of attention_cpu.cl share: a tile's rows in private memory, and their scores.

#include "attention.h"
#include "../include/vectors.h"

// PoCL compiles a kernel's body several times over, but a function that stays apart only once.
#define APART static __attribute__((noinline))

#define K_VECTORS (DP / 16)
#define V_VECTORS (DVP / 16)
#define LANE_NUMBERS ((int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15))

// Vector n of row r. Sixteen rows are interleaved, so that transposing each 16 vectors in place
// gives, at (r / 16) * width + i, element i of those sixteen rows.
#define AT(width, r, n) ((r) / 16 * (width) + (n) * 16 + (r) % 16)

typedef struct {
    float16 queries[ROWS / 16 * DP];  // with Q_INT8, codes: sums of their products are exact in a float
    float16 acc[ROWS / 16 * DVP];
    float top[ROWS], total[ROWS];
    float factor[ROWS];  // from a sum of products to a score
    float sum[ROWS];     // of a query's elements, by which the offset of an int8 key counts
    int first[ROWS], end[ROWS], mask_start[ROWS];
} Rows;

// One head's part of a page.
typedef struct {
    int first_key;
    __global const uchar *keys, *values, *centre;
    __global const float2 *key_scales, *value_scales;
} Block;

INLINE Block block_at(CONTEXT Tile t, int index) {
    const int page = page_at(PASS t, index);
    __global const uint* words = segment_of(PASS page);
    const Block block = {
        index * PAGE,
        (__global const uchar*)(words + key_word(PASS page, t.head, 0)),
        (__global const uchar*)(words + value_word(PASS page, t.head, 0)),
        (__global const uchar*)(words + centre_word(PASS page, t.head, 0)),
        (__global const float2*)(words + key_scale_word(PASS page, t.head, 0)),
        (__global const float2*)(words + value_scale_word(PASS page, t.head, 0)),
    };
    return block;
}

// Keys stay codes, and their scales go onto the sums; values are decoded.
INLINE float16 key16(Block block, int slot, int n) {
    return load16(block.keys + (slot * DP + n * 16) * TYPE_BYTES(K_TYPE), K_TYPE, 1, 16);
}
INLINE float16 centre16(Block block, int n) {
    return 256.0f * load16(block.centre + n * 16, TYPE_I8, 1, 16) + load16(block.centre + DP + n * 16, TYPE_I8, 1, 16);
}
INLINE float16 value16(Block block, int slot, int n) {
    const float16 x = load16(block.values + (slot * DVP + n * 16) * TYPE_BYTES(V_TYPE), V_TYPE, 1, 16);
    return QUANTISED(V_TYPE) ? x * block.value_scales[slot].x + block.value_scales[slot].y : x;
}

// Weights below 2^-80 become 0, which keeps slow subnormal numbers out of the sums.
INLINE float16 weights16(float16 score, float16 top) {
    const float16 power = (score - top) * LOG2E;
    return power < -80.0f ? 0.0f : power_of_two16(power < -80.0f ? -80.0f : power);
}

// As `capped`.
APART float16 capped16(float16 score, float cap) {
    const float16 x = score / cap, square = x * x, e = weights16(-2.0f * APPLY16(fabs, x), 0.0f);
    const float16 far = (x < 0.0f ? (float16)(-cap) : cap) * (1.0f - e) / (1.0f + e);
    return square < 0.04f ? SMALL_CAPPED(score, square) : far;
}

INLINE float16 score16(CONTEXT float16 scaled, float16 bias) {
    return bias == HIDDEN ? bias : (p.softcap != 0.0f ? capped16(scaled, p.softcap) : scaled) + bias;
}

// What the masks add to row r's scores for 16 keys from `key` on, or HIDDEN.
INLINE float16 bias16(CONTEXT Tile t, const Rows* rows, int r, int key) {
    Lanes bias = {0.0f};
    if (HAS(mask) && key >= t.mask_key && key + 16 <= t.end_key) {
        bias.vector = LD16(mask, rows->mask_start[r] + key - t.mask_key, 16);
        if (MASK_KEEPS) bias.vector = bias.vector != 0.0f ? 0.0f : (float16)(HIDDEN);
    } else if (HAS(mask)) {
        for (int i = 0; i < min(16, t.end_key - key); i++) bias.lanes[i] = mask_bias(PASS t, rows->mask_start[r], key + i);
    }
    const int16 keys = key + LANE_NUMBERS;
    return keys < rows->first[r] || keys >= rows->end[r] ? HIDDEN : bias.vector;
}

INLINE float largest16(float16 a) {
    a = larger16(a, (float16)(a.hi, a.lo));
    return fmax(fmax(fmax(a.s0, a.s1), fmax(a.s2, a.s3)), fmax(fmax(a.s4, a.s5), fmax(a.s6, a.s7)));
}

// Fills `count` rows. Those past the tile's last see no key.
APART void load_rows(CONTEXT Tile t, Rows* rows, int count) {
    NO_UNROLL for (int r = 0; r < count; r++) {
        const int own = min(r, t.rows - 1), row = row_of(PASS t, own), query = query_of(PASS t, own);
        const int at = p.resume ? partial_at(PASS row, t.split) : 0;
        float16 sum = 0.0f, size = 0.0f;
        for (int n = 0; n < K_VECTORS; n++) {
            const float16 x = rows->queries[AT(DP, r, n)] = LD16(q, row * D + n * 16, VALID(D, n));
            size = larger16(APPLY16(fabs, x), size);
        }
        const float largest = Q_INT8 ? largest16(size) : 127.0f;
        for (int n = 0; n < K_VECTORS && K_TYPE == TYPE_I8; n++) {
            float16* x = rows->queries + AT(DP, r, n);
            if (Q_INT8) *x = APPLY16(rint, *x * (127.0f / fmax(largest, SMALLEST_RANGE)));
            sum += *x;
        }
        for (int n = 0; n < V_VECTORS; n++) rows->acc[AT(DVP, r, n)] = p.resume ? LD16(partial, at + n * 16, 16) : 0.0f;
        rows->top[r] = p.resume ? LD(partial, at + PARTIAL_STATS) : NO_SCORE;
        rows->total[r] = p.resume ? LD(partial, at + PARTIAL_STATS + 1) : 0.0f;
        rows->factor[r] = p.scale * (largest / 127.0f);
        rows->sum[r] = sum16(sum);
        rows->first[r] = first_visible(PASS t, query);
        rows->end[r] = r < t.rows ? end_visible(PASS t, query) : 0;
        rows->mask_start[r] = mask_of(PASS t, own);
    }
}

APART void store_rows(CONTEXT Tile t, const Rows* rows) {
    NO_UNROLL for (int r = 0; r < t.rows; r++) {
        const int row = row_of(PASS t, r);
        if (p.direct) {
            const float factor = output_factor(PASS row, rows->top[r], rows->total[r]);
            for (int n = 0; n < V_VECTORS; n++) ST16(result, row * DV + n * 16, VALID(DV, n), rows->acc[AT(DVP, r, n)] * factor);
        } else {
            const int at = partial_at(PASS row, t.split);
            for (int n = 0; n < V_VECTORS; n++) ST16(partial, at + n * 16, 16, rows->acc[AT(DVP, r, n)]);
            ST4(partial, at + PARTIAL_STATS, make4(rows->top[r], rows->total[r], 0.0f, 0.0f));
        }
    }
}
