// Where a scan finds the S or dS with which a span starts, and where it leaves the last. `at` counts within
// [HEADS, K, V].
//
// Where launches cut a sequence, `before` and `after` are [S or dS, HEADS, K, V] at the span's two ends. Without
// `states` only S is carried, into `after`.

#include "heads.h"

#define IN_CALL(span, at) (((span).row * p.all_key_heads + p.first_key_head) * p.sharing * K * V + (at))

INLINE float first_value(CONTEXT Span span, int direction, int at) {
    if (direction == FORWARD) {
        if (HAS(before) && span.before > 0) return LD(before, at);
        return HAS(initial) ? LD(initial, IN_CALL(span, at)) : 0.0f;
    }
    if (HAS(after) && span.after > 0) return LD(after, HEADS * K * V + at);
    return HAS(d_final) ? LD(d_final, IN_CALL(span, at)) : 0.0f;
}

INLINE void store_last_value(CONTEXT Span span, int direction, int at, float value) {
    if (!HAS(states)) {
        if (HAS(after) && span.after > 0) ST(after, at, value);
    } else if (direction == REVERSE) {
        if (HAS(before) && span.before > 0) ST(before, HEADS * K * V + at, value);
        if (HAS(d_initial) && span.before == 0) ST(d_initial, IN_CALL(span, at), value);
    }
}
