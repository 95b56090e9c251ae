// The Vulkan interface of kernels/experts/experts_combine.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int ALIGNED = 1;
layout(constant_id = 7) const int TOP = 1;
layout(constant_id = 8) const int y_type = 1;
layout(constant_id = 9) const int shares_type = 1;
layout(constant_id = 10) const int shared_out_type = 1;
layout(constant_id = 11) const int shared_gate_type = 1;
layout(constant_id = 12) const int residual_type = 1;
layout(constant_id = 13) const int result_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int y_at;
    int shares_at;
    int shared_out_at;
    int shared_gate_at;
    int residual_at;
    int result_at;
    int items;
    int width;
} p;
READS(0, y)
READS(1, shares)
READS(2, shared_out)
READS(3, shared_gate)
READS(4, residual)
WRITES(5, result)

#include "../../kernels/experts/experts_combine.cl"
KERNEL_ENTRY
