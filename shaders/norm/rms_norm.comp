// The Vulkan interface of kernels/norm/rms_norm.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int ALIGNED = 1;
layout(constant_id = 7) const int TEAM = 1;
layout(constant_id = 8) const int GATE_FIRST = 1;
layout(constant_id = 9) const int RESIDUAL_LAST = 1;
layout(constant_id = 10) const int x_type = 1;
layout(constant_id = 11) const int weight_type = 1;
layout(constant_id = 12) const int residual_type = 1;
layout(constant_id = 13) const int gate_type = 1;
layout(constant_id = 14) const int result_type = 1;
layout(constant_id = 15) const int sum_type = 1;
layout(constant_id = 16) const int team_values_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int x_at;
    int weight_at;
    int residual_at;
    int gate_at;
    int result_at;
    int sum_at;
    int rows;
    int width;
    int heads;
    int weights;
    int interleave;
    float eps;
} p;
READS(0, x)
READS(1, weight)
READS(2, residual)
READS(3, gate)
WRITES(4, result)
WRITES(5, sum)
shared float2 team_values[team_values_length];

#include "../../kernels/norm/rms_norm.cl"
KERNEL_ENTRY
