// The Vulkan interface of kernels/attention/softmax_rows.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int DV = 64;
layout(constant_id = 7) const int PACK = 1;
layout(constant_id = 8) const int tops_type = 1;
layout(constant_id = 9) const int totals_type = 1;
layout(constant_id = 10) const int sums_type = 1;
layout(constant_id = 11) const int partial_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int tops_at;
    int totals_at;
    int sums_at;
    int partial_at;
    int items;
} p;
WRITES(0, tops)
WRITES(1, totals)
WRITES(2, sums)
WRITES(3, partial)

#include "../../kernels/attention/softmax_rows.cl"
KERNEL_ENTRY
