// out = silu(conv(x)), with x and out [tokens, channels]. With GATED, out = c * conv(b * x), and a token of x
// holds b, c and x.
// An invocation owns four channels of one span of at most RUN tokens.

#include "conv_run.h"
#include "../include/gates.h"

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const int quads = CEIL_DIV(p.channels, 4), channel = GLOBAL_ID % quads * 4;
    const Span span = load_span(PASS GLOBAL_ID / quads);
    if (span.left == 0) return;
    float4 y[RUN];
    convolve_run(PASS span, 0, channel, p.channels - channel, y);
    UNROLL for (int t = 0; t < RUN; t++) {
        const int valid = t < span.count ? p.channels - channel : 0;
        if (GATED != 0) y[t] *= x_quad(PASS span.first + min(t, span.count - 1), p.channels + channel, p.channels - channel);
        else y[t] = silu4(y[t]);
        ST_QUAD(result, (span.first + t) * p.channels + channel, valid, y[t]);
    }
}
