// G_i = the sum of g up to token i within its chunk; G_low is what rounding G left out.
// An invocation owns one gate of one head over one chunk.

#include "stage.h"

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const Place at = locate(PASS 1, p.gates);
    // Multiples of 1/64 add up exactly, and what is left over stays small.
    PRECISE float coarse = 0.0f, fine = 0.0f;
    for (int i = 0; i < at.span.count; i++) {
        const int index = GATE_AT(at.span.first + i, at.head, at.column);
        const float gate = HAS(g) ? floor_gate(LD(g, index)) : 0.0f;
        const float rounded = rint(gate * 64.0f) * 0.015625f;
        coarse += rounded;
        fine += gate - rounded;
        PRECISE float sum = coarse + fine;
        PRECISE float error = (coarse - sum) + fine;
        ST(G, index, sum);
        if (HAS(G_low)) ST(G_low, index, error);
    }
}
