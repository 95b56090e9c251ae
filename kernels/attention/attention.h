// What every kernel that takes keys into running softmaxes shares; linattn/operators/attention/tiling.py
// declares their arguments.
//
// The p.share query heads of one KV head are rows of one matrix: row r of a sequence is its query
// r / p.share, head r % p.share. A work-group owns a tile of at most ROWS such rows, one KV head and
// one of p.splits shares of the keys. It starts from `partial` if p.resume, else from nothing. It
// writes `result` if p.direct (then p.splits is 1), else `partial`, even if it saw no key.
//
// A long call is several launches, over ascending runs of whole pages. A split that takes every
// p.splits-th block of keys, counted from key 0, has work in each and adds in the same order
// wherever the runs end.
//
//   q      [tokens, Hq, D]
//   pages  [tiles, 8]  sequence, first row, rows, the sequence's queries, its new keys, where its
//                      query 0 is in q, where that query's mask starts, and padding.
//                      A tile of no rows is idle. From word p.sequences_at on there follow
//          [sequences, 4]  length before the call, first key, end key, where its page 0 would be
//                      listed; and then the lists of pages.
//
// With IN_PLACE there are no pages. segment0 and segment1 are the call's own k and v, [tokens, Hkv, D or
// DV] with no padding, and a sequence's fourth number is its first token in them.

#include "../include/quads.h"
#include "pages.h"
#include "softmax.h"

struct Tile {
    int head, split;
    int first_row, rows;
    int first_key, end_key;  // all that a row of the tile may see in this launch; maybe none
    int diagonal;            // the last key that the sequence's query 0 sees under a causal mask
    int token, mask_start;   // of the sequence's query 0
    int mask_key;            // the key in the mask's column 0; earlier ones are visible
    int page_list;
};
#ifndef GLSL
typedef struct Tile Tile;
#endif

// p.window is 0 without a causal mask, and larger than any length for a causal mask with no window.
INLINE int first_visible(CONTEXT Tile t, int query) {
    return p.window == 0 ? 0 : max(t.diagonal + query + 1, p.window) - p.window;
}
INLINE int end_visible(CONTEXT Tile t, int query) {
    return p.window == 0 ? t.end_key : min(t.end_key, t.diagonal + query + 1);
}

// The tile of work-group `group`. Those with the most keys come first.
INLINE Tile find_tile(CONTEXT int group) {
    const int at = group / (p.kv_heads * p.splits) * 8;
    const uint4 rows = LDW4(pages, at), places = LDW4(pages, at + 4);
    const uint4 keys = LDW4(pages, p.sequences_at + to_int(rows.x) * 4);
    const int past = to_int(keys.x), count = past + to_int(places.x);
    Tile t;
    t.head = group % p.kv_heads;
    t.split = group / p.kv_heads % p.splits;
    t.first_row = to_int(rows.y);
    t.rows = to_int(rows.z);
    t.diagonal = count - to_int(rows.w);
    t.token = to_int(places.y);
    t.mask_start = to_int(places.z);
    t.mask_key = p.mask_new != 0 ? past : 0;
    t.page_list = to_int(keys.w);
    t.end_key = min(count, to_int(keys.z));
    t.end_key = end_visible(PASS t, (t.first_row + t.rows - 1) / p.share);
    t.first_key = max(to_int(keys.y), first_visible(PASS t, t.first_row / p.share));
    return t;
}

// The page that holds keys index * PAGE on. Only pages that overlap first_key..end_key are listed.
// IN_PLACE it is that first key's number, whose low bits name segment0.
INLINE int page_at(CONTEXT Tile t, int index) {
    return IN_PLACE != 0 ? index * PAGE : LDI(pages, p.sequences_at + t.page_list + index);
}

// The first word of the tile's key or value in a slot. IN_PLACE, slots past the last key repeat it.
INLINE int row_in_place(CONTEXT Tile t, int key) { return (t.page_list + min(key, t.end_key - 1)) * p.kv_heads + t.head; }
INLINE int key_at(CONTEXT Tile t, int page, int slot) {
    return IN_PLACE != 0 ? row_in_place(PASS t, page + slot) * K_WORDS : key_word(PASS page, t.head, slot);
}
INLINE int value_at(CONTEXT Tile t, int page, int slot) {
    return IN_PLACE != 0 ? row_in_place(PASS t, page + slot) * V_WORDS : value_word(PASS page, t.head, slot);
}

// The first block of `size` keys that is in sight and is this split's, which takes every p.splits-th.
INLINE int first_block(CONTEXT Tile t, int size) {
    const int block = t.first_key / size;
    return block + (t.split + p.splits - block % p.splits) % p.splits;
}

// Of the tile's row r: its query in the sequence, its row in q, result and partial, and its mask.
INLINE int query_of(CONTEXT Tile t, int r) { return (t.first_row + r) / p.share; }
INLINE int row_of(CONTEXT Tile t, int r) {
    return ((t.token + query_of(PASS t, r)) * p.kv_heads + t.head) * p.share + (t.first_row + r) % p.share;
}
INLINE int mask_of(CONTEXT Tile t, int r) {
    const int head = t.head * p.share + (t.first_row + r) % p.share;
    return t.mask_start + head * p.mask_head + query_of(PASS t, r) * p.mask_query;
}

// Elements i to i + 3 of a row of q, with zeros past D.
INLINE float4 query4(CONTEXT int row, int i) {
    const int at = row * D + i;
    if (D % 4 == 0) return i < D ? LD4(q, at) : splat4(0.0f);
    return make4(i < D ? LD(q, at) : 0.0f, i + 1 < D ? LD(q, at + 1) : 0.0f,
                 i + 2 < D ? LD(q, at + 2) : 0.0f, i + 3 < D ? LD(q, at + 3) : 0.0f);
}

// Four whole numbers as the bytes of a word.
INLINE uint pack_codes(float4 x) {
    return (to_uint(to_int(x.x)) & 255u) | (to_uint(to_int(x.y)) & 255u) << 8 | (to_uint(to_int(x.z)) & 255u) << 16 | to_uint(to_int(x.w)) << 24;
}

// The built-in tanh of some drivers overflows, and that of others loses small arguments.
#define SMALL_CAPPED(score, square) \
    ((score) * (1.0f - (square) * (0.33333333f - (square) * (0.13333333f - (square) * 0.05396825f))))
INLINE float capped(float score, float cap) {
    const float x = score / cap, square = x * x;
    if (square < 0.04f) return SMALL_CAPPED(score, square);
    const float e = fast_exp2(-2.0f * LOG2E * fabs(x));
    return (x < 0.0f ? -cap : cap) * (1.0f - e) / (1.0f + e);
}

INLINE bool is_hidden(float bias) { return as_uint(bias) == 0xff800000u; }

#define MASK_KEEPS (mask_type == TYPE_I32 || mask_type >= TYPE_I8)  // rather than adds

// What the mask adds to a score, or HIDDEN. `mask_row` is from mask_of; the key must exist.
INLINE float mask_bias(CONTEXT Tile t, int mask_row, int key) {
    if (!HAS(mask) || key < t.mask_key) return 0.0f;
    const int at = mask_row + key - t.mask_key;
    if (MASK_KEEPS) return LDI(mask, at) != 0 ? 0.0f : HIDDEN;
    return LD(mask, at);
}

// The score of row r for a key, from q . k. It is HIDDEN, whatever the product, if the row does not
// see the key. That key's value may be NaN too, so it is not enough to multiply it by 0.
INLINE float score_of(CONTEXT Tile t, int r, int key, float product) {
    const int query = query_of(PASS t, r);
    if (r >= t.rows || key < first_visible(PASS t, query) || key >= end_visible(PASS t, query)) return HIDDEN;
    const float bias = mask_bias(PASS t, mask_of(PASS t, r), key);
    if (is_hidden(bias)) return HIDDEN;
    return (p.softcap != 0.0f ? capped(product * p.scale, p.softcap) : product * p.scale) + bias;
}

// Ends a launch for columns i to i + 3 of row r. Column 0 brings the row's top and total along.
INLINE void store_row4(CONTEXT Tile t, int r, int i, float4 acc, float top, float total) {
    const int row = row_of(PASS t, r), at = partial_at(PASS row, t.split);
    if (p.direct != 0) {
        store_output4(PASS row, i, acc * output_factor(PASS row, top, total));
    } else {
        ST4(partial, at + i, acc);
        // One by one, since the vectoriser of Intel's CPU runtime loses a quad that is stored here.
        if (i == 0) EACH(j, 4) ST(partial, at + PARTIAL_STATS + j, j == 0 ? top : j == 1 ? total : 0.0f);
    }
}
