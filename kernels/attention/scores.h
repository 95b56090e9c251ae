// From a product to a score, in kernels that have the constant SOFTCAP.

#include "attention.h"

INLINE float biased(float score, float bias) { return is_hidden(bias) ? HIDDEN : HAS(mask) ? score + bias : score; }

INLINE float scaled(CONTEXT float product) {
    return SOFTCAP != 0 ? capped(product * p.scale, p.softcap) : product * p.scale;
}
