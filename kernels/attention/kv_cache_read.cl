// Copies keys and values of a float type out of pages: the reverse of kv_cache_update.
// runs.h has the buffers and what an invocation owns.

#include "runs.h"

KERNEL {
    const Row r = find_row(PASS_ONLY);
    if (r.row < 0) return;
    for (int i = r.lane; i < (r.is_value != 0 ? DV : D); i += LANES) {
        const float4 four = row4(PASS r.is_value != 0 ? V_TYPE : K_TYPE, r.page, r.word, i / 4 * 4);
        const float x = i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
        if (r.is_value != 0) ST(v, r.row * DV + i, x);
        else ST(k, r.row * D + i, x);
    }
}
