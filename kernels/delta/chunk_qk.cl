// P[i,j] = scale (q_i . k_j) exp(G_i - G_j) for j <= i, else 0. An invocation owns one element.

#include "stage_products.h"

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const Place at = locate(PASS p.chunk, p.chunk);
    if (at.i >= at.span.count) return;
    const int token = at.span.first + at.i;
    const float product = at.column <= at.i ? decayed_product(PASS token, at.span.first + at.column, at.head) : 0.0f;
    ST(P, HEAD_AT(token, at.head, p.chunk) + at.column, p.scale * product);
}
