// The Vulkan interface of kernels/linear/linear_prepare.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 1) const int GROUP = 1;
layout(constant_id = 2) const int SUBGROUP = 1;
layout(constant_id = 3) const int TILE = 16;
layout(constant_id = 4) const int PIECE = 161616;
layout(constant_id = 5) const int ALIGNED = 1;
layout(constant_id = 6) const int TEAM = 1;
layout(constant_id = 7) const int x_type = 1;
layout(constant_id = 8) const int result_type = 1;
layout(constant_id = 9) const int team_values_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int x_at;
    int result_at;
    int rows;
    int depth;
    int result_stride;
} p;
READS(0, x)
WRITES(1, result)
shared float2 team_values[team_values_length];

#include "../../kernels/linear/linear_prepare.cl"
KERNEL_ENTRY
