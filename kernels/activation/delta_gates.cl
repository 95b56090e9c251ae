// g = rate * softplus(a + bias);  beta = sigmoid(b),  where a row of ab is a [p.heads] and then b [p.heads].
// An invocation owns one head of one token.

#include "../include/activations.h"

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const int head = GLOBAL_ID % p.heads, at = 2 * (GLOBAL_ID - head) + head;
    const float a = LD(ab, at) + LD(bias, head);
    ST(g, GLOBAL_ID, LD(rate, head) * (fmax(a, 0.0f) + log_one_plus(exp(-fabs(a)))));
    ST(beta, GLOBAL_ID, logistic(LD(ab, at + p.heads)));
}
