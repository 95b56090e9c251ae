// The Vulkan interface of kernels/activation/gated_activation.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int SIGMOID = 1;
layout(constant_id = 7) const int ALIGNED = 1;
layout(constant_id = 8) const int gate_type = 1;
layout(constant_id = 9) const int up_type = 1;
layout(constant_id = 10) const int result_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int gate_at;
    int up_at;
    int result_at;
    int items;
    int size;
} p;
READS(0, gate)
READS(1, up)
WRITES(2, result)

#include "../../kernels/activation/gated_activation.cl"
KERNEL_ENTRY
