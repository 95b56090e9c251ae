// The Vulkan interface of kernels/backward/delta_back_solve.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int K = 64;
layout(constant_id = 7) const int V = 64;
layout(constant_id = 8) const int BY_ROW = 1;
layout(constant_id = 9) const int spans_type = 1;
layout(constant_id = 10) const int rows_type = 1;
layout(constant_id = 11) const int decays_type = 1;
layout(constant_id = 12) const int v_type = 1;
layout(constant_id = 13) const int g_type = 1;
layout(constant_id = 14) const int beta_type = 1;
layout(constant_id = 15) const int d_out_type = 1;
layout(constant_id = 16) const int keys_type = 1;
layout(constant_id = 17) const int columns_type = 1;
layout(constant_id = 18) const int shares_length = 1;
layout(constant_id = 19) const int pairs_length = 1;
layout(constant_id = 20) const int strengths_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int spans_at;
    int rows_at;
    int decays_at;
    int v_at;
    int g_at;
    int beta_at;
    int d_out_at;
    int keys_at;
    int columns_at;
    int key_heads;
    int all_key_heads;
    int first_key_head;
    int sharing;
    float scale;
} p;
READS(0, spans)
READS(1, rows)
READS(2, decays)
READS(3, v)
READS(4, g)
READS(5, beta)
READS(6, d_out)
WRITES(7, keys)
WRITES(8, columns)
shared float shares[shares_length];
shared float pairs[pairs_length];
shared float strengths[strengths_length];

#include "../../kernels/backward/delta_back_solve.cl"
KERNEL_ENTRY
