// result = sum over j of shares[j] y[j] + sigmoid(shared_gate) shared_out + residual,  for each token.
//
//   y [tokens, TOP, p.width]     shares [tokens, TOP]     shared_gate [tokens]
//   shared_out, residual, result [tokens, p.width]
//
// An invocation owns four channels of a token.

#include "../include/activations.h"
#include "../include/quads.h"

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const int quads = CEIL_DIV(p.width, 4), token = GLOBAL_ID / quads, k = GLOBAL_ID % quads * 4, left = p.width - k, at = token * p.width + k;
    float4 sum = splat4(0.0f);
    EACH(j, TOP) sum += LD(shares, token * TOP + j) * LD_QUAD(y, (token * TOP + j) * p.width + k, left);
    if (HAS(shared_out)) sum += (HAS(shared_gate) ? logistic(LD(shared_gate, token)) : 1.0f) * LD_QUAD(shared_out, at, left);
    if (HAS(residual)) sum += LD_QUAD(residual, at, left);
    ST_QUAD(result, at, left, sum);
}
