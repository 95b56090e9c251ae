// The Vulkan interface of kernels/delta/chunk_state_update.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int spans_type = 1;
layout(constant_id = 7) const int k_type = 1;
layout(constant_id = 8) const int G_type = 1;
layout(constant_id = 9) const int G_low_type = 1;
layout(constant_id = 10) const int Vn_type = 1;
layout(constant_id = 11) const int initial_type = 1;
layout(constant_id = 12) const int state_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int spans_at;
    int k_at;
    int G_at;
    int G_low_at;
    int Vn_at;
    int initial_at;
    int state_at;
    int items;
    int chunk;
    int key_heads;
    int heads;
    int key_width;
    int value_width;
    int gates;
    int key_stride;
    int value_stride;
    int fresh;
    int delta;
    float scale;
} p;
READS(0, spans)
READS(1, k)
READS(2, G)
READS(3, G_low)
READS(4, Vn)
READS(5, initial)
WRITES(6, state)

#include "../../kernels/delta/chunk_state_update.cl"
KERNEL_ENTRY
