// The input of a causal convolution of width W over p.channels channels.
//
//   x           [tokens, channels], or [B, channels, p.tokens] with CHANNELS_FIRST. Spans count
//               from its token p.lead. With GATED it has three parts b, c, x and the input is b * x.
//   conv_state  [rows, channels, W - 1], the inputs before this call; zeros if absent

#include "../include/quads.h"

INLINE int x_index(CONTEXT int token, int channel) {
    const int n = p.lead + token, width = p.channels * (GATED != 0 ? 3 : 1);
    if (CHANNELS_FIRST != 0) return (n / p.tokens * width + channel) * p.tokens + n % p.tokens;
    return n * width + channel;
}

INLINE float past_input(CONTEXT int row, int channel, int position) {
    return HAS(conv_state) ? LD(conv_state, (row * p.channels + channel + 1) * (W - 1) + position) : 0.0f;
}

// `position` is the token's place among its sequence's tokens in this call, negative before them.
INLINE float conv_input(CONTEXT int token, int position, int row, int channel) {
    if (position < 0) return past_input(PASS row, channel, position);
    const float first = LD(x, x_index(PASS token, channel));
    return GATED != 0 ? first * LD(x, x_index(PASS token, 2 * p.channels + channel)) : first;
}
