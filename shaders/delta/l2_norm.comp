// The Vulkan interface of kernels/delta/l2_norm.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int x_type = 1;
layout(constant_id = 7) const int result_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int x_at;
    int result_at;
    int items;
    int heads;
    int width;
    int x_stride;
} p;
READS(0, x)
WRITES(1, result)

#include "../../kernels/delta/l2_norm.cl"
KERNEL_ENTRY
