// The backward pass of silu(conv(x)). It convolves again, and an invocation owns a slice of the channels in one span.
//
//   x [tokens, p.channels], from p.lead tokens before the spans'     d_out, d_x [tokens, p.channels]
//   conv_weight [p.channels, W]     conv_state, d_conv_state [sequences, p.channels, W - 1]
//   shares [span, W + 1, p.channels]: the span's terms of the gradients of the taps, and of the bias
//
// An input's gradient comes from W outputs, so the invocation goes W - 1 tokens past its span.

#include "../include/spans.h"
#include "slices.h"

INLINE Slice silu_slope(Slice y) {
    const Slice small = exp_of(y < 0.0f ? y : -y), share = 1.0f / (1.0f + small);
    return (y < 0.0f ? small * share : share) + y * small * share * share;
}

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const int slices = CEIL_DIV(p.channels, SLICE), index = GLOBAL_ID / slices;
    const int channel = GLOBAL_ID % slices * SLICE, valid = p.channels - channel;
    const Span span = load_span(PASS index);
    const int first = span.first * p.channels + channel, past = (span.row * p.channels + channel) * (W - 1);

    // The inputs of one output, oldest first, and their gradients so far.
    Slice taps[W], inputs[W], gradients[W], of_taps[W], of_bias = splat(0.0f);
    const Slice bias = HAS(conv_bias) ? LD_SLICE(conv_bias, channel, valid) : splat(0.0f);
    EACH(tap, W) {
        taps[tap] = LD_APART(conv_weight, channel * W + tap, W, valid);
        inputs[tap] = gradients[tap] = of_taps[tap] = splat(0.0f);
        if (tap < W - 1 && span.before > 0) inputs[tap] = LD_SLICE(x, first + (p.lead + tap - (W - 1)) * p.channels, valid);
        else if (tap < W - 1 && HAS(conv_state)) inputs[tap] = LD_APART(conv_state, past + tap, W - 1, valid);
    }

    NO_UNROLL for (int t = 0; t < span.count + W - 1; t++) {
        if (t < span.count + span.after) {
            inputs[W - 1] = LD_SLICE(x, first + (p.lead + t) * p.channels, valid);
            Slice y = bias;
            EACH(tap, W) y += taps[tap] * inputs[tap];
            const Slice dy = LD_SLICE(d_out, first + t * p.channels, valid) * silu_slope(y);
            EACH(tap, W) gradients[tap] += dy * taps[tap];
            if (t < span.count) {
                EACH(tap, W) of_taps[tap] += dy * inputs[tap];
                of_bias += dy;
            }
        }
        if (t >= W - 1) ST_SLICE(d_x, first + (t - (W - 1)) * p.channels, valid, gradients[0]);
        if (t < W - 1 && HAS(d_conv_state) && span.before == 0) ST_APART(d_conv_state, past + t, W - 1, valid, gradients[0]);
        EACH(tap, W - 1) {
            inputs[tap] = inputs[tap + 1];
            gradients[tap] = gradients[tap + 1];
        }
        gradients[W - 1] = splat(0.0f);
    }
    EACH(tap, W) ST_SLICE(shares, (index * (W + 1) + tap) * p.channels + channel, valid, of_taps[tap]);
    ST_SLICE(shares, (index * (W + 1) + W) * p.channels + channel, valid, of_bias);
}
