// The Vulkan interface of kernels/delta/delta_scan_matrix.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int K = 64;
layout(constant_id = 7) const int V = 64;
layout(constant_id = 8) const int KP = 64;
layout(constant_id = 9) const int CHUNK = 16;
layout(constant_id = 10) const int BLOCK = 1;
layout(constant_id = 11) const int BY_ROW = 1;
layout(constant_id = 12) const int DELTA = 1;
layout(constant_id = 13) const int COLUMNS = 64;
layout(constant_id = 14) const int W = 1;
layout(constant_id = 15) const int GATED = 1;
layout(constant_id = 16) const int CHANNELS_FIRST = 1;
layout(constant_id = 17) const int ALIGNED = 1;
layout(constant_id = 18) const int LAYOUT = 1;
layout(constant_id = 19) const int PARTS = 1;
layout(constant_id = 20) const int SPLIT_ROLES = 1;
layout(constant_id = 21) const int MOVERS = 1;
layout(constant_id = 22) const int RUN = 1;
layout(constant_id = 23) const int prepared_type = 1;
layout(constant_id = 24) const int solved_type = 1;
layout(constant_id = 25) const int weights_type = 1;
layout(constant_id = 26) const int skip_type = 1;
layout(constant_id = 27) const int initial_type = 1;
layout(constant_id = 28) const int spans_type = 1;
layout(constant_id = 29) const int x_type = 1;
layout(constant_id = 30) const int conv_state_type = 1;
layout(constant_id = 31) const int conv_weight_type = 1;
layout(constant_id = 32) const int conv_bias_type = 1;
layout(constant_id = 33) const int result_type = 1;
layout(constant_id = 34) const int journal_type = 1;
layout(constant_id = 35) const int next_state_type = 1;
layout(constant_id = 36) const int state_type = 1;
layout(constant_id = 37) const int rows_length = 1;
layout(constant_id = 38) const int matrices_length = 1;
layout(constant_id = 39) const int taps_length = 1;
layout(constant_id = 40) const int token_weights_length = 1;
layout(constant_id = 41) const int exchange_length = 1;
layout(constant_id = 42) const int staged_length = 1;
layout(constant_id = 43) const int operand_tiles_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int prepared_at;
    int solved_at;
    int weights_at;
    int skip_at;
    int initial_at;
    int spans_at;
    int x_at;
    int conv_state_at;
    int conv_weight_at;
    int conv_bias_at;
    int result_at;
    int journal_at;
    int next_state_at;
    int state_at;
    int key_heads;
    int heads;
    int fresh;
    int ring;
    int entry_size;
    int channels;
    int lead;
    int tokens;
    int together;
    int chunks_at;
} p;
READS(0, prepared)
READS(1, solved)
READS(2, weights)
READS(3, skip)
READS(4, initial)
READS(5, spans)
READS(6, x)
READS(7, conv_state)
READS(8, conv_weight)
READS(9, conv_bias)
WRITES(10, result)
WRITES(11, journal)
WRITES(12, next_state)
WRITES(13, state)
shared uint4 rows[rows_length];
shared uint4 matrices[matrices_length];
shared float4 taps[taps_length];
shared float4 token_weights[token_weights_length];
shared float4 exchange[exchange_length];
shared float4 staged[staged_length];
shared uint4 operand_tiles[operand_tiles_length];

#include "../../kernels/delta/delta_scan_matrix.cl"
KERNEL_ENTRY
