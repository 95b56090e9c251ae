// The Vulkan interface of kernels/backward/delta_back_scan.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int K = 64;
layout(constant_id = 7) const int V = 64;
layout(constant_id = 8) const int BY_ROW = 1;
layout(constant_id = 9) const int COLUMNS = 64;
layout(constant_id = 10) const int spans_type = 1;
layout(constant_id = 11) const int keys_type = 1;
layout(constant_id = 12) const int initial_type = 1;
layout(constant_id = 13) const int d_final_type = 1;
layout(constant_id = 14) const int states_type = 1;
layout(constant_id = 15) const int d_initial_type = 1;
layout(constant_id = 16) const int columns_type = 1;
layout(constant_id = 17) const int before_type = 1;
layout(constant_id = 18) const int after_type = 1;
layout(constant_id = 19) const int s_length = 1;
layout(constant_id = 20) const int written_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int spans_at;
    int keys_at;
    int initial_at;
    int d_final_at;
    int states_at;
    int d_initial_at;
    int columns_at;
    int before_at;
    int after_at;
    int key_heads;
    int all_key_heads;
    int first_key_head;
    int sharing;
} p;
READS(0, spans)
READS(1, keys)
READS(2, initial)
READS(3, d_final)
WRITES(4, states)
WRITES(5, d_initial)
WRITES(6, columns)
WRITES(7, before)
WRITES(8, after)
shared float4 s[s_length];
shared float4 written[written_length];

#include "../../kernels/backward/delta_back_scan.cl"
KERNEL_ENTRY
