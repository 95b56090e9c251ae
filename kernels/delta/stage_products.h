#include "stage.h"

// (q_i . k_j) exp(G_i - G_j) for tokens i and j of the slab.
INLINE float decayed_product(CONTEXT int i, int j, int head) {
    float sum = 0.0f;
    for (int row = 0; row < p.key_width; row++) {
        float term = LD(q, KEY_AT(i, head) + row) * LD(k, KEY_AT(j, head) + row);
        if (p.gates > 1) term *= gate_exp(G_SINCE(i, j, head, row));
        sum += term;
    }
    return p.gates > 1 ? sum : sum * gate_exp(G_SINCE(i, j, head, 0));
}
