// The Vulkan interface of kernels/drafts/accept_drafts.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int tokens_type = 1;
layout(constant_id = 7) const int drafts_type = 1;
layout(constant_id = 8) const int result_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int tokens_at;
    int drafts_at;
    int result_at;
    int items;
} p;
READS(0, tokens)
READS(1, drafts)
WRITES(2, result)

#include "../../kernels/drafts/accept_drafts.cl"
KERNEL_ENTRY
