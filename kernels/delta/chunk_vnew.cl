// Vn = U - Wk S. An invocation owns one element.

#include "stage.h"
#include "state_source.h"

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const Place at = locate(PASS p.chunk, p.value_width);
    if (at.i >= at.span.count) return;
    const int token = at.span.first + at.i, index = HEAD_AT(token, at.head, p.value_width) + at.column;
    float sum = 0.0f;
    for (int row = 0; row < p.key_width; row++) {
        const int element = (HEAD_AT(at.span.row, at.head, p.key_width) + row) * p.value_width + at.column;
        sum = fma(LD(Wk, HEAD_AT(token, at.head, p.key_width) + row), LD_STATE(at.span, element), sum);
    }
    ST(Vn, index, LD(U, index) - sum);
}
