// The convolution of four channels over RUN tokens, with each input read once.
// conv_weight is [channels, W], oldest tap first; conv_bias [channels] is optional.

#include "conv_input.h"
#include "spans.h"

// y[t] is for token `start + t` of the span. Channels from `valid` on give zero.
INLINE void convolve_run(CONTEXT Span span, int start, int channel, int valid, INOUT float4 y[RUN]) {
    float4 window[W - 1 + RUN];
    UNROLL for (int i = 0; i < W - 1 + RUN; i++) {
        const int t = start + i - (W - 1), position = span.before + t;
        window[i] = conv_input_quad(PASS span.first + t, channel, t < span.count && position >= 0 ? valid : 0);
    }
    UNROLL for (int i = 0; i < W - 1; i++) {
        const int position = span.before + start + i - (W - 1);
        if (position < 0) {
            window[i] = make4(valid > 0 ? past_input(PASS span.row, channel, position) : 0.0f,
                              valid > 1 ? past_input(PASS span.row, channel + 1, position) : 0.0f,
                              valid > 2 ? past_input(PASS span.row, channel + 2, position) : 0.0f,
                              valid > 3 ? past_input(PASS span.row, channel + 3, position) : 0.0f);
        }
    }
    float weights[4 * W];  // [channel, tap]
    UNROLL for (int i = 0; i < W; i++) {
        const float4 quad = LD_QUAD(conv_weight, channel * W + 4 * i, min(valid, 4) * W - 4 * i);
        UNROLL for (int j = 0; j < 4; j++) weights[4 * i + j] = part4(quad, j);
    }
    const float4 bias = LD_QUAD(conv_bias, channel, HAS(conv_bias) ? valid : 0);
    UNROLL for (int t = 0; t < RUN; t++) {
        y[t] = bias;
        UNROLL for (int i = 0; i < W; i++) {
            const float4 tap = make4(weights[i], weights[W + i], weights[2 * W + i], weights[3 * W + i]);
            y[t] = fma(tap, window[t + i], y[t]);
        }
    }
}
