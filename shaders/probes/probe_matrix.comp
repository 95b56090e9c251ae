// The Vulkan interface of kernels/probes/probe_matrix.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int CHAINS = 1;
layout(constant_id = 7) const int LAYOUT = 1;
layout(constant_id = 8) const int result_type = 1;
layout(constant_id = 9) const int operands_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int result_at;
    int items;
    int rounds;
} p;
WRITES(0, result)
shared uint4 operands[operands_length];

#include "../../kernels/probes/probe_matrix.cl"
KERNEL_ENTRY
