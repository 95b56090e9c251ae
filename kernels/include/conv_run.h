// The convolution of four channels over RUN tokens, with each input read once.
// conv_weight is [channels, W], oldest tap first; conv_bias [channels] is optional.

#include "conv_input.h"
#include "spans.h"

// y[t] is for token `start + t` of the span, which must have a token. Tokens past its end and channels
// from `valid` on give anything: loads with no condition can all be in flight together.
INLINE void convolve_run(CONTEXT Span span, int start, int channel, int valid, INOUT float4 y[RUN]) {
    if (ALIGNED != 0) {
        channel = valid > 0 ? channel : 0;
        valid = 4;
    }
    float4 window[W - 1 + RUN];
    EACH(i, W - 1 + RUN) {
        const int t = clamp(start + i - (W - 1), -span.before, span.count - 1);
        window[i] = conv_input_quad(PASS span.first + t, channel, valid);
    }
    float weights[4 * W];  // [channel, tap]
    EACH(i, W) {
        const float4 quad = LD_QUAD(conv_weight, channel * W + 4 * i, min(valid, 4) * W - 4 * i);
        EACH(j, 4) weights[4 * i + j] = part4(quad, j);
    }
    const float4 bias = LD_QUAD(conv_bias, channel, HAS(conv_bias) ? valid : 0);
    if (span.before + start < W - 1) EACH(i, W - 1) {
        const int position = span.before + start + i - (W - 1), at = min(position, -1);
        const float4 past = make4(valid > 0 ? past_input(PASS span.row, channel, at) : 0.0f,
                                  valid > 1 ? past_input(PASS span.row, channel + 1, at) : 0.0f,
                                  valid > 2 ? past_input(PASS span.row, channel + 2, at) : 0.0f,
                                  valid > 3 ? past_input(PASS span.row, channel + 3, at) : 0.0f);
        if (position < 0) window[i] = past;
    }
    UNROLL for (int t = 0; t < RUN; t++) {
        y[t] = bias;
        UNROLL for (int i = 0; i < W; i++) {
            const float4 tap = make4(weights[i], weights[W + i], weights[2 * W + i], weights[3 * W + i]);
            y[t] = fma(tap, window[t + i], y[t]);
        }
    }
}
