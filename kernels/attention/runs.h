// How invocations share out rows that move between k, v [tokens, heads, D or DV] and pages.
//
//   pages  [p.runs, 4]  first token, tokens, page, first slot: tokens that go to one page
//
// A run of no tokens is idle. LANES adjacent invocations own one token's key or value for one head.

#include "page_rows.h"

INLINE Row find_row(CONTEXT_ONLY) {
    const int item = GLOBAL_ID / LANES, head = item % p.kv_heads, token = item / p.kv_heads % p.longest;
    const int half_run = item / (p.kv_heads * p.longest);
    if (half_run / 2 >= p.runs) return page_row(PASS 0, 0, -1, -1, 0, 0, 0);
    const uint4 run = LDW4(pages, half_run / 2 * 4);
    const int first = to_int(run.x) * p.kv_heads + head, row = token < to_int(run.y) ? first + token * p.kv_heads : -1;
    return page_row(PASS GLOBAL_ID % LANES, half_run % 2, row, run.w == 0u ? first : -1, to_int(run.z), head, to_int(run.w) + token);
}
