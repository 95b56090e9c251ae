// The Vulkan interface of kernels/activation/delta_gates.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 1) const int GROUP = 1;
layout(constant_id = 2) const int SUBGROUP = 1;
layout(constant_id = 3) const int TILE = 16;
layout(constant_id = 4) const int PIECE = 161616;
layout(constant_id = 5) const int ab_type = 1;
layout(constant_id = 6) const int rate_type = 1;
layout(constant_id = 7) const int bias_type = 1;
layout(constant_id = 8) const int g_type = 1;
layout(constant_id = 9) const int beta_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int ab_at;
    int rate_at;
    int bias_at;
    int g_at;
    int beta_at;
    int items;
    int heads;
} p;
READS(0, ab)
READS(1, rate)
READS(2, bias)
WRITES(3, g)
WRITES(4, beta)

#include "../../kernels/activation/delta_gates.cl"
KERNEL_ENTRY
