// M = (I - A)^-1 with A[i,j] = -beta_i (k_i . k_j) exp(G_i - G_j) for j < i, by substitution:
// M[i] = e_i + sum over j < i of A[i,j] M[j]. q is bound to k. Without p.delta, M = I.
// A work-group owns one head of one chunk, and an invocation one column, which it keeps in `column`.

#include "stage_products.h"

KERNEL {
    const Span span = load_span(PASS GROUP_ID / p.heads);
    const int head = GROUP_ID % p.heads, j = LOCAL_ID;
    float column[GROUP];
    for (int i = 0; i < span.count; i++) {
        const int token = span.first + i;
        float a = 0.0f;
        if (p.delta != 0 && j < i) {
            a = -LD(beta, token * p.heads + head) * decayed_product(PASS token, span.first + j, head);
        }
        a_row[j] = a;
        BARRIER();
        float m = i == j ? 1.0f : 0.0f;
        for (int l = j; l < i; l++) m = fma(a_row[l], column[l], m);
        column[i] = m;
        if (j < p.chunk) ST(M, HEAD_AT(token, head, p.chunk) + j, m);
        BARRIER();
    }
}
