// The Vulkan interface of kernels/backward/delta_back_chunks_matrix.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int K = 64;
layout(constant_id = 7) const int V = 64;
layout(constant_id = 8) const int NORM = 1;
layout(constant_id = 9) const int STEP = 32;
layout(constant_id = 10) const int LAYOUT = 1;
layout(constant_id = 11) const int spans_type = 1;
layout(constant_id = 12) const int rows_type = 1;
layout(constant_id = 13) const int factors_type = 1;
layout(constant_id = 14) const int gates_type = 1;
layout(constant_id = 15) const int d_out_type = 1;
layout(constant_id = 16) const int columns_type = 1;
layout(constant_id = 17) const int states_type = 1;
layout(constant_id = 18) const int powers_type = 1;
layout(constant_id = 19) const int d_q_type = 1;
layout(constant_id = 20) const int d_k_type = 1;
layout(constant_id = 21) const int d_v_type = 1;
layout(constant_id = 22) const int d_g_type = 1;
layout(constant_id = 23) const int d_beta_type = 1;
layout(constant_id = 24) const int partial_type = 1;
layout(constant_id = 25) const int stage_length = 1;
layout(constant_id = 26) const int gate_sums_length = 1;
layout(constant_id = 27) const int strengths_length = 1;
layout(constant_id = 28) const int row_factors_length = 1;
layout(constant_id = 29) const int gate_terms_length = 1;
layout(constant_id = 30) const int column_terms_length = 1;
layout(constant_id = 31) const int state_terms_length = 1;
layout(constant_id = 32) const int along_length = 1;
layout(constant_id = 33) const int peaks_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int spans_at;
    int rows_at;
    int factors_at;
    int gates_at;
    int d_out_at;
    int columns_at;
    int states_at;
    int powers_at;
    int d_q_at;
    int d_k_at;
    int d_v_at;
    int d_g_at;
    int d_beta_at;
    int partial_at;
    int key_heads;
    int all_key_heads;
    int first_key_head;
    int sharing;
    int head;
    float scale;
} p;
READS(0, spans)
READS(1, rows)
READS(2, factors)
READS(3, gates)
READS(4, d_out)
READS(5, columns)
READS(6, states)
READS(7, powers)
WRITES(8, d_q)
WRITES(9, d_k)
WRITES(10, d_v)
WRITES(11, d_g)
WRITES(12, d_beta)
WRITES(13, partial)
shared uint4 stage[stage_length];
shared float2 gate_sums[gate_sums_length];
shared float strengths[strengths_length];
shared float row_factors[row_factors_length];
shared float gate_terms[gate_terms_length];
shared float column_terms[column_terms_length];
shared float state_terms[state_terms_length];
shared float along[along_length];
shared uint peaks[peaks_length];

#include "../../kernels/backward/delta_back_chunks_matrix.cl"
KERNEL_ENTRY
