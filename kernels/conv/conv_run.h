// The convolution of four channels over RUN tokens, with each input read once.
// conv_weight is [channels, W], oldest tap first; conv_bias [channels] is optional.

#include "conv_input.h"
#include "../include/spans.h"

// Channels that do not exist repeat the last that does, and so do tokens. Loads with no condition
// are all in flight together, and compile far sooner.
#define LAST(j) (ALIGNED != 0 ? (j) : min(j, valid - 1))

INLINE float4 x_quad(CONTEXT int token, int channel, int valid) {
    const int at = x_index(PASS token, channel), apart = CHANNELS_FIRST != 0 ? p.tokens : 1;
    if (ALIGNED != 0 && CHANNELS_FIRST == 0) return LD4(x, at);
    return make4(LD(x, at), LD(x, at + LAST(1) * apart), LD(x, at + LAST(2) * apart), LD(x, at + LAST(3) * apart));
}

// `position` is negative.
INLINE float4 past_quad(CONTEXT int row, int channel, int valid, int position) {
    return make4(past_input(PASS row, channel, position), past_input(PASS row, channel + LAST(1), position),
                 past_input(PASS row, channel + LAST(2), position), past_input(PASS row, channel + LAST(3), position));
}

// y[t] is for token `start + t` of the span, which must have a token. `valid` counts the channels from
// `channel` on, and must be positive.
INLINE void convolve_run(CONTEXT Span span, int start, int channel, int valid, INOUT float4 y[RUN]) {
    float4 window[W - 1 + RUN];
    EACH(i, W - 1 + RUN) {
        const int token = span.first + clamp(start + i - (W - 1), -span.before, span.count - 1);
        window[i] = x_quad(PASS token, channel, valid);
        if (GATED != 0) window[i] *= x_quad(PASS token, 2 * p.channels + channel, valid);
    }
    float own_taps[4 * W];  // [channel, tap]
    EACH(i, W) {
        const float4 quad = ALIGNED != 0 ? LD4(conv_weight, channel * W + 4 * i) : splat4(0.0f);
        EACH(j, 4) {
            const int n = 4 * i + j;
            own_taps[n] = ALIGNED != 0 ? part4(quad, j) : LD(conv_weight, (channel + LAST(n / W)) * W + n % W);
        }
    }
    const float4 bias = LD_QUAD(conv_bias, channel, HAS(conv_bias) ? valid : 0);
    if (span.before + start < W - 1) EACH(i, W - 1) {
        const int position = span.before + start + i - (W - 1);
        const float4 past = past_quad(PASS span.past_row, channel, valid, min(position, -1));
        window[i] = position < 0 ? past : window[i];
    }
    UNROLL for (int t = 0; t < RUN; t++) {
        y[t] = bias;
        UNROLL for (int i = 0; i < W; i++) {
            const float4 tap = make4(own_taps[i], own_taps[W + i], own_taps[2 * W + i], own_taps[3 * W + i]);
            y[t] = fma(tap, window[t + i], y[t]);
        }
    }
}
