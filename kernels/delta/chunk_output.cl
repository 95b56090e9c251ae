// out = scale (q exp G) S + P Vn + skip v. An invocation owns one element.

#include "stage.h"
#include "state_source.h"

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const Place at = locate(PASS p.chunk, p.value_width);
    if (at.i >= at.span.count) return;
    const int token = at.span.first + at.i;
    float sum = 0.0f;
    for (int row = 0; row < p.key_width; row++) {
        const int element = (HEAD_AT(at.span.row, at.head, p.key_width) + row) * p.value_width + at.column;
        const float query = LD(q, KEY_AT(token, at.head) + row) * gate_exp(LD(G, GATE_AT(token, at.head, row)));
        sum = fma(query, LD_STATE(at.span, element), sum);
    }
    sum *= p.scale;
    for (int j = 0; j <= at.i; j++) {
        const float value = LD(Vn, HEAD_AT(at.span.first + j, at.head, p.value_width) + at.column);
        sum = fma(LD(P, HEAD_AT(token, at.head, p.chunk) + j), value, sum);
    }
    if (HAS(skip)) sum = fma(LD(skip, at.head), LD(v, token * p.value_stride + at.head * p.value_width + at.column), sum);
    ST(result, HEAD_AT(token, at.head, p.value_width) + at.column, sum);
}
