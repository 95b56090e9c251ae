// next_state [rows, channels, W - 1] = each sequence's last W - 1 inputs, the oldest of which come
// from conv_state if it has fewer tokens. With a journal, the span's inputs are also kept there.
// An invocation owns one channel of one span.

#include "conv_input.h"
#include "../include/journal.h"
#include "../include/spans.h"

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const int channel = GLOBAL_ID % p.channels;
    const Span span = load_span(PASS GLOBAL_ID / p.channels);
    if (span.left == 0) return;
    if (span.after == 0) {
        UNROLL for (int i = 0; i < W - 1; i++) {
            const int t = span.count + i - (W - 1);
            const float value = conv_input(PASS span.first + t, span.before + t, span.past_row, channel);
            ST(next_state, (span.next_row * p.channels + channel) * (W - 1) + i, value);
        }
    }
    if (HAS(journal)) {
        for (int t = 0; t < span.count; t++) {
            const float value = conv_input(PASS span.first + t, span.before + t, span.past_row, channel);
            ST(journal, journal_entry(PASS span, t) + JOURNAL_INPUTS + channel, value);
        }
    }
}
