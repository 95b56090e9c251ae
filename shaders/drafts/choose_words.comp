// The Vulkan interface of kernels/drafts/choose_words.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int accepted_type = 1;
layout(constant_id = 7) const int words_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int accepted_at;
    int words_at;
    int items;
    int first;
} p;
READS(0, accepted)
WRITES(1, words)

#include "../../kernels/drafts/choose_words.cl"
KERNEL_ENTRY
