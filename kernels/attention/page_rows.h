// One token's key or value for one head, as it moves between k, v [tokens, heads, D or DV] and a page.
// LANES adjacent invocations share it.

#include "pages.h"

struct Row {
    int lane, is_value;
    int row;  // in k or v; -1 for an invocation with nothing to do
    int first_row;  // in k, of the page's first key; -1 if an earlier launch wrote that
    int page, head, word, scale_word;
#ifndef GLSL
    __global uint* segment;  // found once, since that takes a chain of branches
#endif
};
#ifndef GLSL
typedef struct Row Row;
#endif

INLINE Row page_row(CONTEXT int lane, int is_value, int row, int first_row, int page, int head, int slot) {
    Row r;
    r.lane = lane;
    r.is_value = is_value;
    r.row = row;
    r.first_row = first_row;
    r.page = page;
    r.head = head;
    r.word = is_value != 0 ? value_word(PASS page, head, slot) : key_word(PASS page, head, slot);
    r.scale_word = is_value != 0 ? value_scale_word(PASS page, head, slot) : key_scale_word(PASS page, head, slot);
#ifndef GLSL
    r.segment = (__global uint*)segment_of(PASS page);
#endif
    return r;
}
