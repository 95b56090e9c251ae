// The Vulkan interface of kernels/attention/kv_cache_update.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int D = 64;
layout(constant_id = 7) const int DV = 64;
layout(constant_id = 8) const int K_TYPE = 1;
layout(constant_id = 9) const int V_TYPE = 1;
layout(constant_id = 10) const int LANES = 16;
layout(constant_id = 11) const int k_type = 1;
layout(constant_id = 12) const int v_type = 1;
layout(constant_id = 13) const int pages_type = 1;
layout(constant_id = 14) const int segment0_type = 1;
layout(constant_id = 15) const int segment1_type = 1;
layout(constant_id = 16) const int segment2_type = 1;
layout(constant_id = 17) const int segment3_type = 1;
layout(constant_id = 18) const int segment4_type = 1;
layout(constant_id = 19) const int segment5_type = 1;
layout(constant_id = 20) const int segment6_type = 1;
layout(constant_id = 21) const int segment7_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int k_at;
    int v_at;
    int pages_at;
    int segment0_at;
    int segment1_at;
    int segment2_at;
    int segment3_at;
    int segment4_at;
    int segment5_at;
    int segment6_at;
    int segment7_at;
    int kv_heads;
    int runs;
    int longest;
} p;
READS(0, k)
READS(1, v)
READS(2, pages)
WRITES(3, segment0)
WRITES(4, segment1)
WRITES(5, segment2)
WRITES(6, segment3)
WRITES(7, segment4)
WRITES(8, segment5)
WRITES(9, segment6)
WRITES(10, segment7)

#include "../../kernels/attention/kv_cache_update.cl"
KERNEL_ENTRY
