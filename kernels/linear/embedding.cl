// result[t] = p.scale * weight[ids[t]], decoded as weights.h says. An id outside the table gives NaN.
//
// `weight` is p.count rows from row p.first of a table of p.total. An invocation owns an item of a token.

#include "weights.h"

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const int items = CEIL_DIV(p.depth, ITEM), token = GLOBAL_ID / items, index = GLOBAL_ID % items, id = LDI(ids, token);
    const bool is_known = id >= 0 && id < p.total;
    if (is_known && (id < p.first || id >= p.first + p.count)) return;
    const Item item = load_item(PASS is_known ? id - p.first : 0, index);
    EACH(q, ITEM_QUADS) {
        const int k = index * ITEM + 4 * q;
        ST_QUAD(result, token * p.depth + k, p.depth - k, is_known ? p.scale * item_weights(PASS item, index, q) : splat4(NOT_A_NUMBER));
    }
}
