// result = f(gate) * up, where f is SiLU or, with SIGMOID, the sigmoid. An invocation owns four elements.

#include "../include/activations.h"
#include "../include/quads.h"

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const int at = 4 * GLOBAL_ID, left = p.size - at;
    const float4 z = LD_QUAD(gate, at, left), opened = logistic4(z);
    ST_QUAD(result, at, left, (SIGMOID != 0 ? opened : opened * z) * LD_QUAD(up, at, left));
}
