// The Vulkan interface of kernels/linear/linear_few.cl, written by tools/build_shaders.py.
#version 450
#include "../include/vulkan.glsl"

layout(constant_id = 2) const int GROUP = 128;
layout(constant_id = 3) const int SUBGROUP = 32;
layout(constant_id = 4) const int TILE = 16;
layout(constant_id = 5) const int PIECE = 161616;
layout(constant_id = 6) const int LOW = 1;
layout(constant_id = 7) const int HIGH = 1;
layout(constant_id = 8) const int SCALES = 1;
layout(constant_id = 9) const int ZERO = 1;
layout(constant_id = 10) const int TABLE = 1;
layout(constant_id = 11) const int ALIGNED = 1;
layout(constant_id = 12) const int MANTISSAS = 1;
layout(constant_id = 13) const int SHARED_WORDS = 1;
layout(constant_id = 14) const int PAIRS = 1;
layout(constant_id = 15) const int SECTIONS = 1;
layout(constant_id = 16) const int WHOLE_QUADS = 1;
layout(constant_id = 17) const int STRENGTH = 1;
layout(constant_id = 18) const int ROWS = 16;
layout(constant_id = 19) const int COLUMNS = 64;
layout(constant_id = 20) const int OWN = 1;
layout(constant_id = 21) const int SETS = 1;
layout(constant_id = 22) const int EARLY = 1;
layout(constant_id = 23) const int AREA_QUADS = 1;
layout(constant_id = 24) const int MAX_REGISTERS = 1;
layout(constant_id = 25) const int HEADS = 1;
layout(constant_id = 26) const int HEAD = 1;
layout(constant_id = 27) const int INTERLEAVE = 1;
layout(constant_id = 28) const int SIGMOID = 1;
layout(constant_id = 29) const int x_type = 1;
layout(constant_id = 30) const int weight_type = 1;
layout(constant_id = 31) const int codebook_type = 1;
layout(constant_id = 32) const int bias_type = 1;
layout(constant_id = 33) const int residual_type = 1;
layout(constant_id = 34) const int rates_type = 1;
layout(constant_id = 35) const int routes_type = 1;
layout(constant_id = 36) const int slots_type = 1;
layout(constant_id = 37) const int norm_weight_type = 1;
layout(constant_id = 38) const int gate_type = 1;
layout(constant_id = 39) const int result_type = 1;
layout(constant_id = 40) const int g_type = 1;
layout(constant_id = 41) const int beta_type = 1;
layout(constant_id = 42) const int stage_length = 1;
layout(constant_id = 43) const int shared_codebook_length = 1;
layout(push_constant) uniform Scalars {
    int groups;
    int x_at;
    int weight_at;
    int codebook_at;
    int bias_at;
    int residual_at;
    int rates_at;
    int routes_at;
    int slots_at;
    int norm_weight_at;
    int gate_at;
    int result_at;
    int g_at;
    int beta_at;
    int depth;
    int weight_stride;
    int rows;
    int first;
    int columns;
    int x_stride;
    int width;
    int cut1;
    int cut2;
    int cut3;
    int heads;
    int tiles;
    int splits;
    int stretch;
    int share;
    int first_expert;
    int experts;
    float eps;
} p;
READS(0, x)
READS(1, weight)
READS(2, codebook)
READS(3, bias)
READS(4, residual)
READS(5, rates)
READS(6, routes)
READS(7, slots)
READS(8, norm_weight)
READS(9, gate)
WRITES(10, result)
WRITES(11, g)
WRITES(12, beta)
shared uint4 stage[stage_length];
shared uint shared_codebook[shared_codebook_length];

#include "../../kernels/linear/linear_few.cl"
KERNEL_ENTRY
