// The Vulkan interface of kernels/attention/kv_cache_read.cl, written by tools/build_shaders.py.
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
layout(constant_id = 11) const int pages_type = 1;
layout(constant_id = 12) const int segment0_type = 1;
layout(constant_id = 13) const int segment1_type = 1;
layout(constant_id = 14) const int segment2_type = 1;
layout(constant_id = 15) const int segment3_type = 1;
layout(constant_id = 16) const int segment4_type = 1;
layout(constant_id = 17) const int segment5_type = 1;
layout(constant_id = 18) const int segment6_type = 1;
layout(constant_id = 19) const int segment7_type = 1;
layout(constant_id = 20) const int k_type = 1;
layout(constant_id = 21) const int v_type = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int pages_at;
    int segment0_at;
    int segment1_at;
    int segment2_at;
    int segment3_at;
    int segment4_at;
    int segment5_at;
    int segment6_at;
    int segment7_at;
    int k_at;
    int v_at;
    int kv_heads;
    int runs;
    int longest;
} p;
READS(0, pages)
READS(1, segment0)
READS(2, segment1)
READS(3, segment2)
READS(4, segment3)
READS(5, segment4)
READS(6, segment5)
READS(7, segment6)
READS(8, segment7)
WRITES(9, k)
WRITES(10, v)

#include "../../kernels/attention/kv_cache_read.cl"
KERNEL_ENTRY
