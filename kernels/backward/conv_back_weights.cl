// Adds up the p.spans `shares` of conv_back.cl in their order, with p.adds onto the sums of earlier launches.
// An invocation owns one tap, or the bias, of one channel.

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const int channel = GLOBAL_ID % p.channels, tap = GLOBAL_ID / p.channels, at = channel * p.width + tap;
    float sum = 0.0f;
    for (int span = 0; span < p.spans; span++) sum += LD(shares, span * p.items + GLOBAL_ID);
    if (tap < p.width) ST(d_conv_weight, at, p.adds != 0 ? LD(d_conv_weight, at) + sum : sum);
    else if (HAS(d_conv_bias)) ST(d_conv_bias, channel, p.adds != 0 ? LD(d_conv_bias, channel) + sum : sum);
}
