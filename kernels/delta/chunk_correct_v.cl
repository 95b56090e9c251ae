// U = M (beta v) and Wk = M (beta k exp G). Without p.delta, Wk = 0.
// An invocation owns one element of U or of Wk.

#include "stage.h"

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const Place at = locate(PASS p.chunk, p.value_width + p.key_width);
    if (at.i >= at.span.count) return;
    const int token = at.span.first + at.i, row = at.column - p.value_width;
    float sum = 0.0f;
    for (int j = 0; j <= at.i; j++) {
        const int other = at.span.first + j;
        float term = row < 0 ? LD(v, other * p.value_stride + at.head * p.value_width + at.column)
                             : LD(k, KEY_AT(other, at.head) + row) * gate_exp(LD(G, GATE_AT(other, at.head, row)));
        term *= row >= 0 && p.delta == 0 ? 0.0f : HAS(beta) ? LD(beta, other * p.heads + at.head) : 1.0f;
        sum = fma(LD(M, HEAD_AT(token, at.head, p.chunk) + j), term, sum);
    }
    if (row < 0) ST(U, HEAD_AT(token, at.head, p.value_width) + at.column, sum);
    else ST(Wk, HEAD_AT(token, at.head, p.key_width) + row, sum);
}
