// The Vulkan interface of kernels/delta/chunk_output.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int spans_type = 1;
layout(constant_id = 7) const int q_type = 1;
layout(constant_id = 8) const int G_type = 1;
layout(constant_id = 9) const int P_type = 1;
layout(constant_id = 10) const int Vn_type = 1;
layout(constant_id = 11) const int v_type = 1;
layout(constant_id = 12) const int skip_type = 1;
layout(constant_id = 13) const int initial_type = 1;
layout(constant_id = 14) const int state_type = 1;
layout(constant_id = 15) const int result_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int spans_at;
    int q_at;
    int G_at;
    int P_at;
    int Vn_at;
    int v_at;
    int skip_at;
    int initial_at;
    int state_at;
    int result_at;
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
READS(1, q)
READS(2, G)
READS(3, P)
READS(4, Vn)
READS(5, v)
READS(6, skip)
READS(7, initial)
READS(8, state)
WRITES(9, result)

#include "../../kernels/delta/chunk_output.cl"
KERNEL_ENTRY
