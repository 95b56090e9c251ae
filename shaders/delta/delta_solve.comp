// The Vulkan interface of kernels/delta/delta_solve.cl, written by tools/build_shaders.py.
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
layout(constant_id = 13) const int ALIGNED = 1;
layout(constant_id = 14) const int prepared_type = 1;
layout(constant_id = 15) const int factors_type = 1;
layout(constant_id = 16) const int g_type = 1;
layout(constant_id = 17) const int beta_type = 1;
layout(constant_id = 18) const int spans_type = 1;
layout(constant_id = 19) const int solved_type = 1;
layout(constant_id = 20) const int weights_type = 1;
layout(constant_id = 21) const int faded_type = 1;
layout(constant_id = 22) const int journal_type = 1;
layout(constant_id = 23) const int stage_length = 1;
layout(constant_id = 24) const int steps_length = 1;
layout(constant_id = 25) const int passed_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int prepared_at;
    int factors_at;
    int g_at;
    int beta_at;
    int spans_at;
    int solved_at;
    int weights_at;
    int faded_at;
    int journal_at;
    int key_heads;
    int heads;
    int sharing;
    int batches;
    int stride;
    int ring;
    int entry_size;
    float scale;
} p;
READS(0, prepared)
READS(1, factors)
READS(2, g)
READS(3, beta)
READS(4, spans)
WRITES(5, solved)
WRITES(6, weights)
WRITES(7, faded)
WRITES(8, journal)
shared uint4 stage[stage_length];
shared float4 steps[steps_length];
shared float passed[passed_length];

#include "../../kernels/delta/delta_solve.cl"
KERNEL_ENTRY
