// The Vulkan interface of kernels/experts/experts_fetch.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int ALIGNED = 1;
layout(constant_id = 7) const int fetches_type = 1;
layout(constant_id = 8) const int source_type = 1;
layout(constant_id = 9) const int cache_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int fetches_at;
    int source_at;
    int cache_at;
    int words;
    int first_expert;
    int experts;
    float start;
    float stop;
} p;
READS(0, fetches)
READS(1, source)
WRITES(2, cache)

#include "../../kernels/experts/experts_fetch.cl"
KERNEL_ENTRY
