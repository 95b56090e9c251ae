// How invocations share out rows that move between k, v [tokens, heads, D or DV] and pages.
//
//   pages  [p.runs, 4]  first token, tokens, page, first slot: tokens that go to one page
//
// A run of no tokens is idle. LANES adjacent invocations own one token's key or value for one head.

#include "pages.h"

struct Row {
    int lane, is_value;
    int row;  // in k or v; -1 for an invocation with nothing to do
    int page, word, scale_word;
};
#ifndef GLSL
typedef struct Row Row;
#endif

INLINE Row find_row(CONTEXT_ONLY) {
    const int item = GLOBAL_ID / LANES, head = item % p.kv_heads, token = item / p.kv_heads % p.longest;
    const int half_run = item / (p.kv_heads * p.longest);
    Row r;
    r.lane = GLOBAL_ID % LANES;
    r.is_value = half_run % 2;
    r.row = -1;
    if (half_run / 2 >= p.runs) return r;
    const uint4 run = LDW4(pages, half_run / 2 * 4);
    const int slot = to_int(run.w) + token;
    if (token < to_int(run.y)) r.row = (to_int(run.x) + token) * p.kv_heads + head;
    r.page = to_int(run.z);
    r.word = r.is_value != 0 ? value_word(PASS r.page, head, slot) : key_word(PASS r.page, head, slot);
    r.scale_word = r.is_value != 0 ? value_scale_word(PASS r.page, head, slot) : key_scale_word(PASS r.page, head, slot);
    return r;
}
