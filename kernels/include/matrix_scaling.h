// Finds the power of two by which a subgroup scales its operands.

#include "matrix.h"
#include "scaling.h"

// A running maximum in four chains, which do not wait for each other.
INLINE float4 with_size(float4 sizes, float x) { return make4(sizes.y, sizes.z, sizes.w, fmax(sizes.x, fabs(x))); }

// Bits that compare as sizes do. An infinity must not scale the values beside it to nothing, so it does not count.
INLINE uint size_bits(float size) { return is_finite(size) ? as_uint(size) : 0u; }

INLINE float largest_of(float size) { return as_float(subgroup_largest(size_bits(size))); }

// The scaling that brings the subgroup's largest `size` to 2^exponent.
INLINE float2 subgroup_scaling(float size, int exponent) { return power_scaling(largest_of(size), exponent); }
