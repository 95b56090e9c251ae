// Where a scan finds the S or dS with which a span starts, and where it leaves the last. `at` counts within
// [HEADS, K, V].
//
// Where launches cut a sequence, `before` and `after` are [S or dS, HEADS, K, V] at the span's two ends. Without
// `states` only S is carried, into `after`.

#include "heads.h"

#define IN_CALL(span, at) (((span).row * p.all_key_heads + p.first_key_head) * p.sharing * K * V + (at))

// Whether a scan starts, or ends, where launches cut its sequence.
INLINE bool starts_at_cut(Span span, int direction) { return HAS(before) && (direction == FORWARD ? span.before : span.after) > 0; }
INLINE bool ends_at_cut(Span span, int direction) { return starts_at_cut(span, 1 - direction); }

INLINE float first_value(CONTEXT Span span, int direction, bool is_cut, int at) {
    if (is_cut) return direction == FORWARD ? LD(before, at) : LD(after, HEADS * K * V + at);
    if (direction == FORWARD) return HAS(initial) ? LD(initial, IN_CALL(span, at)) : 0.0f;
    return HAS(d_final) ? LD(d_final, IN_CALL(span, at)) : 0.0f;
}

INLINE void store_last_value(CONTEXT Span span, int direction, bool is_cut, int at, float value) {
    if (!HAS(states)) {
        if (is_cut) ST(after, at, value);
    } else if (direction == REVERSE) {
        if (is_cut) ST(before, HEADS * K * V + at, value);
        else if (HAS(d_initial)) ST(d_initial, IN_CALL(span, at), value);
    }
}
