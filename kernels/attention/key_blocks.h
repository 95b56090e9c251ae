// What the GPU-tuned attention kernels share. Each takes the keys in blocks of KEYS, which divides
// PAGE, and has the shared arrays row_list[ROWS], spoilt_rows[ROWS] and, for Q_INT8, query_sizes[ROWS].

#include "scores.h"

// sum + a . b as one chain of multiply-adds, which `dot` is not.
INLINE float add_products(float sum, float4 a, float4 b) { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

INLINE int page_of_block(CONTEXT Tile t, int block) {
    return block * KEYS < t.end_key ? page_at(PASS t, block / (PAGE / KEYS)) : 0;
}

// Lists each row's first key, end key, mask and place in q, so that no loop over keys divides by
// p.share. Rows past the tile's last repeat it: they are computed like any other, and never stored.
INLINE void list_rows(CONTEXT Tile t) {
    for (int r = LOCAL_ID; r < ROWS; r += GROUP) {
        const int row = min(r, t.rows - 1), query = query_of(PASS t, row);
        row_list[r] = make_uint4(first_visible(PASS t, query), end_visible(PASS t, query), mask_of(PASS t, row),
                                 row_of(PASS t, row));
        spoilt_rows[r] = 0u;
        if (Q_INT8 != 0) {
            float4 sizes = splat4(SMALLEST_RANGE);
            for (int i = 0; i < D; i += 4) sizes = fmax(sizes, fabs(query4(PASS row_of(PASS t, row), i)));
            query_sizes[r] = max4(sizes);
        }
    }
    BARRIER();
}
#define LISTED_ROW(r) to_int(row_list[r].w)

// With Q_INT8, the codes of elements i to i + 3 of row r's query, and what a code of 1 stands for.
INLINE float4 listed_codes4(CONTEXT int r, int i) { return rint(query4(PASS LISTED_ROW(r), i) * (127.0f / query_sizes[r])); }
#define QUERY_UNIT(r) (query_sizes[r] / 127.0f)

// Those elements. Q_INT8 rounds them to their codes, so that floats give the scores of integer products.
INLINE float4 listed_query4(CONTEXT int r, int i) {
    return Q_INT8 != 0 ? listed_codes4(PASS r, i) * QUERY_UNIT(r) : query4(PASS LISTED_ROW(r), i);
}

// The causal mask, the window and the end of the keys hide nothing of a block that starts between these.
#define CLEAR_FROM to_int(row_list[ROWS - 1].x)
#define CLEAR_UNTIL (to_int(row_list[0].y) - KEYS)
INLINE bool is_edge(CONTEXT int start) { return start < CLEAR_FROM || start > CLEAR_UNTIL; }

// What is added to row r's score for a key, or HIDDEN. The mask is read whatever the key, so that a
// lane's loads need not wait for each other.
INLINE float bias_of(CONTEXT Tile t, int r, int key) {
    const uint4 row = row_list[r];
    const float bias = mask_bias(PASS t, to_int(row.z), min(key, t.end_key - 1));
    return key >= to_int(row.x) && key < to_int(row.y) ? bias : HIDDEN;
}

INLINE bool are_finite(float4 low, float4 high) {
    const uint4 carries = ((as_uint4(low) & 0x7f800000u) + 0x800000u) | ((as_uint4(high) & 0x7f800000u) + 0x800000u);
    return (carries.x | carries.y | carries.z | carries.w) < 0x80000000u;
}

// Whether some row may not see all of the block that has this key.
INLINE bool may_hide(CONTEXT int key) { return HAS(mask) || is_edge(PASS key & -KEYS); }

// Whether a part of a key's value must be replaced by zeros, because a weight of 0 would not cancel it. The
// rows that do see it then get NaN's bits in `spoilt_rows`, which a kernel adds to their totals in the end.
INLINE bool must_drop(CONTEXT Tile t, int key, bool finite) {
    if (finite || !may_hide(PASS key)) return false;
    NO_UNROLL for (int r = 0; r < t.rows; r++)
        if (!is_hidden(bias_of(PASS t, r, key))) RAISE(spoilt_rows[r], as_uint(NOT_A_NUMBER));
    return true;
}

// Clears what must_drop names among the 16-bit values that this invocation has put into `stage`, for the block
// from key `start` on. PLACE(row, index) is where a run of them lies.
#define DROP_VALUES(type, start, PLACE)                                                                     \
    NO_UNROLL for (int row = LOCAL_ID / (DVP / 8); row < KEYS && LOCAL_ID < GROUP - GROUP % (DVP / 8); row += GROUP / (DVP / 8)) { \
        const int at = PLACE(row, LOCAL_ID % (DVP / 8));                                                    \
        if (must_drop(PASS t, (start) + row, halves_are_finite(type, stage[at]))) stage[at] = make_uint4(0u, 0u, 0u, 0u); \
    }

// A row's top and total as the launch finds them, and then two numbers of the kernel's own.
INLINE float4 load_stats(CONTEXT Tile t, int r) {
    if (p.resume == 0) return make4(NO_SCORE, 0.0f, NO_SCORE, 0.0f);
    return LD4(partial, partial_at(PASS LISTED_ROW(r), t.split) + PARTIAL_STATS);
}

// Columns i to i + 3 of a row's acc, as the launch finds them.
INLINE float4 load_acc4(CONTEXT Tile t, int r, int i) {
    return p.resume != 0 && i < DVP ? LD4(partial, partial_at(PASS LISTED_ROW(r), t.split) + i) : splat4(0.0f);
}
