// Writes the next convolution state of `count` channels, if the span ends its sequence's tokens.
// `invocations` share the work, and `id` is this one's place among them.

#include "conv_input.h"
#include "../include/spans.h"

INLINE void move_conv_state(CONTEXT Span span, int first_channel, int count, int id, int invocations) {
    if (HAS(next_state) && span.after == 0) for (int i = id; i < count * (W - 1); i += invocations) {
        const int channel = first_channel + i / max(W - 1, 1), t = span.count + i % max(W - 1, 1) - (W - 1);
        const float value = conv_input(PASS span.first + t, span.before + t, span.past_row, channel);
        ST(next_state, (span.next_row * p.channels + channel + 1) * (W - 1) + t - span.count, value);
    }
}
