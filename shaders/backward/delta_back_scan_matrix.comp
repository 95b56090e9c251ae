// The Vulkan interface of kernels/backward/delta_back_scan_matrix.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int K = 64;
layout(constant_id = 7) const int V = 64;
layout(constant_id = 8) const int STEP = 32;
layout(constant_id = 9) const int LAYOUT = 1;
layout(constant_id = 10) const int spans_type = 1;
layout(constant_id = 11) const int rows_type = 1;
layout(constant_id = 12) const int matrices_type = 1;
layout(constant_id = 13) const int weights_type = 1;
layout(constant_id = 14) const int v_type = 1;
layout(constant_id = 15) const int d_out_type = 1;
layout(constant_id = 16) const int initial_type = 1;
layout(constant_id = 17) const int d_final_type = 1;
layout(constant_id = 18) const int columns_type = 1;
layout(constant_id = 19) const int states_type = 1;
layout(constant_id = 20) const int powers_type = 1;
layout(constant_id = 21) const int d_initial_type = 1;
layout(constant_id = 22) const int before_type = 1;
layout(constant_id = 23) const int after_type = 1;
layout(constant_id = 24) const int step_rows_length = 1;
layout(constant_id = 25) const int step_matrices_length = 1;
layout(constant_id = 26) const int step_weights_length = 1;
layout(constant_id = 27) const int values_length = 1;
layout(constant_id = 28) const int value_powers_length = 1;
layout(constant_id = 29) const int operand_tiles_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int spans_at;
    int rows_at;
    int matrices_at;
    int weights_at;
    int v_at;
    int d_out_at;
    int initial_at;
    int d_final_at;
    int columns_at;
    int states_at;
    int powers_at;
    int d_initial_at;
    int before_at;
    int after_at;
    int key_heads;
    int all_key_heads;
    int first_key_head;
    int sharing;
} p;
READS(0, spans)
READS(1, rows)
READS(2, matrices)
READS(3, weights)
READS(4, v)
READS(5, d_out)
READS(6, initial)
READS(7, d_final)
WRITES(8, columns)
WRITES(9, states)
WRITES(10, powers)
WRITES(11, d_initial)
WRITES(12, before)
WRITES(13, after)
shared uint4 step_rows[step_rows_length];
shared uint4 step_matrices[step_matrices_length];
shared float4 step_weights[step_weights_length];
shared float4 values[values_length];
shared float value_powers[value_powers_length];
shared uint4 operand_tiles[operand_tiles_length];

#include "../../kernels/backward/delta_back_scan_matrix.cl"
KERNEL_ENTRY
