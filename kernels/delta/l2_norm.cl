// out = x / sqrt(sum(x^2) + 1e-6) over each head. x is [tokens, p.heads, p.width] with p.x_stride
// between tokens; out is dense. An invocation owns one head of one token.

#include "../include/gates.h"

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const int first = GLOBAL_ID / p.heads * p.x_stride + GLOBAL_ID % p.heads * p.width;
    float2 squares = make2(0.0f, 0.0f);
    for (int i = 0; i < p.width; i++) squares += rms_squares(make4(LD(x, first + i), 0.0f, 0.0f, 0.0f));
    const float2 factors = norm_factors(squares.x, squares.y);
    for (int i = 0; i < p.width; i++) ST(result, GLOBAL_ID * p.width + i, LD(x, first + i) * factors.x * factors.y);
}
