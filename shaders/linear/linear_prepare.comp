// The Vulkan interface of kernels/linear/linear_prepare.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int ALIGNED = 1;
layout(constant_id = 7) const int TEAM = 1;
layout(constant_id = 8) const int SPREAD = 1;
layout(constant_id = 9) const int HEADS = 1;
layout(constant_id = 10) const int HEAD = 1;
layout(constant_id = 11) const int INTERLEAVE = 1;
layout(constant_id = 12) const int SIGMOID = 1;
layout(constant_id = 13) const int x_type = 1;
layout(constant_id = 14) const int norm_weight_type = 1;
layout(constant_id = 15) const int gate_type = 1;
layout(constant_id = 16) const int result_type = 1;
layout(constant_id = 17) const int team_values_length = 1;
layout(constant_id = 18) const int head_squares_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int x_at;
    int norm_weight_at;
    int gate_at;
    int result_at;
    int depth;
    int width;
    float eps;
} p;
READS(0, x)
READS(1, norm_weight)
READS(2, gate)
WRITES(3, result)
shared float2 team_values[team_values_length];
shared float2 head_squares[head_squares_length];

#include "../../kernels/linear/linear_prepare.cl"
KERNEL_ENTRY
