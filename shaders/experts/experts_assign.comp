// The Vulkan interface of kernels/experts/experts_assign.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int ALIGNED = 1;
layout(constant_id = 7) const int routes_type = 1;
layout(constant_id = 8) const int own_type = 1;
layout(constant_id = 9) const int fetches_type = 1;
layout(constant_id = 10) const int directory_type = 1;
layout(constant_id = 11) const int needed_length = 1;
layout(constant_id = 12) const int missing_length = 1;
layout(constant_id = 13) const int found_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int routes_at;
    int own_at;
    int fetches_at;
    int directory_at;
    int tiles;
    int pitch;
    int experts;
    int slots;
    int scans;
} p;
READS(0, routes)
READS(1, own)
WRITES(2, fetches)
WRITES(3, directory)
shared uint needed[needed_length];
shared int missing[missing_length];
shared uint found[found_length];

#include "../../kernels/experts/experts_assign.cl"
KERNEL_ENTRY
