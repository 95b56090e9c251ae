// The Vulkan interface of kernels/delta/chunk_vnew.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int spans_type = 1;
layout(constant_id = 7) const int U_type = 1;
layout(constant_id = 8) const int Wk_type = 1;
layout(constant_id = 9) const int initial_type = 1;
layout(constant_id = 10) const int state_type = 1;
layout(constant_id = 11) const int Vn_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int spans_at;
    int U_at;
    int Wk_at;
    int initial_at;
    int state_at;
    int Vn_at;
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
READS(1, U)
READS(2, Wk)
READS(3, initial)
READS(4, state)
WRITES(5, Vn)

#include "../../kernels/delta/chunk_vnew.cl"
KERNEL_ENTRY
