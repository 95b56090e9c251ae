// The Vulkan interface of kernels/probes/probe_fma.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int CHAINS = 1;
layout(constant_id = 7) const int result_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int result_at;
    int items;
    int rounds;
    float factor;
    float step;
} p;
WRITES(0, result)

#include "../../kernels/probes/probe_fma.cl"
KERNEL_ENTRY
