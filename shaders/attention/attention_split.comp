// The Vulkan interface of kernels/attention/attention_split.cl, written by tools/build_shaders.py.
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
layout(constant_id = 10) const int Q_INT8 = 1;
layout(constant_id = 11) const int IN_PLACE = 1;
layout(constant_id = 12) const int ROWS = 16;
layout(constant_id = 13) const int SOFTCAP = 1;
layout(constant_id = 14) const int KEYS = 16;
layout(constant_id = 15) const int LANES = 16;
layout(constant_id = 16) const int q_type = 1;
layout(constant_id = 17) const int mask_type = 1;
layout(constant_id = 18) const int sinks_type = 1;
layout(constant_id = 19) const int pages_type = 1;
layout(constant_id = 20) const int segment0_type = 1;
layout(constant_id = 21) const int segment1_type = 1;
layout(constant_id = 22) const int segment2_type = 1;
layout(constant_id = 23) const int segment3_type = 1;
layout(constant_id = 24) const int segment4_type = 1;
layout(constant_id = 25) const int segment5_type = 1;
layout(constant_id = 26) const int segment6_type = 1;
layout(constant_id = 27) const int segment7_type = 1;
layout(constant_id = 28) const int result_type = 1;
layout(constant_id = 29) const int partial_type = 1;
layout(constant_id = 30) const int products_length = 1;
layout(constant_id = 31) const int sums_length = 1;
layout(constant_id = 32) const int stream_stats_length = 1;
layout(constant_id = 33) const int stream_acc_length = 1;
layout(constant_id = 34) const int row_list_length = 1;
layout(constant_id = 35) const int spoilt_rows_length = 1;
layout(constant_id = 36) const int query_sizes_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int q_at;
    int mask_at;
    int sinks_at;
    int pages_at;
    int segment0_at;
    int segment1_at;
    int segment2_at;
    int segment3_at;
    int segment4_at;
    int segment5_at;
    int segment6_at;
    int segment7_at;
    int result_at;
    int partial_at;
    int sequences_at;
    int kv_heads;
    int share;
    int splits;
    int resume;
    int direct;
    int window;
    int mask_head;
    int mask_query;
    int mask_new;
    float scale;
    float softcap;
} p;
READS(0, q)
READS(1, mask)
READS(2, sinks)
READS(3, pages)
READS(4, segment0)
READS(5, segment1)
READS(6, segment2)
READS(7, segment3)
READS(8, segment4)
READS(9, segment5)
READS(10, segment6)
READS(11, segment7)
WRITES(12, result)
WRITES(13, partial)
shared float products[products_length];
shared float sums[sums_length];
shared float2 stream_stats[stream_stats_length];
shared float4 stream_acc[stream_acc_length];
shared uint4 row_list[row_list_length];
shared uint spoilt_rows[spoilt_rows_length];
shared float query_sizes[query_sizes_length];

#include "../../kernels/attention/attention_split.cl"
KERNEL_ENTRY
