// The GLSL side of the dialect that kernels are written in; kernels/include/opencl.h is the other.
// Buffers are arrays of 32-bit words, so no shader needs 8-bit or 16-bit storage.

#extension GL_EXT_control_flow_attributes : require
#ifdef HAS_SUBGROUP
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#endif
#ifdef HAS_DOT
#extension GL_EXT_integer_dot_product : require
#define dot_bytes(a, b, sum) (dotPacked4x8EXT(int(a), int(b)) + (sum))
#endif
#ifdef HAS_MATRIX
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#pragma use_vulkan_memory_model
#endif
#if defined(HAS_MATRIX) || defined(HAS_HALF)
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif

layout(local_size_x_id = 0) in;

#define GLSL 1
#define INLINE
#define CONTEXT
#define PASS
#define CONTEXT_ONLY
#define PASS_ONLY
#define CONSTANT(name, value) const int name = value;
#define INOUT inout

#define KERNEL void kernel_body()
#define KERNEL_ENTRY void main() { if (GROUP_ID < p.groups) kernel_body(); }

// Masking LOCAL_ID with these tells a compiler its range, so that divisions become shifts.
#define ID_BITS ((GROUP & (GROUP - 1)) == 0 ? GROUP - 1 : 0xffff)
#ifdef HAS_SUBGROUP
// Vulkan does not promise that a subgroup's lanes have consecutive local ids, so ids come from lanes.
#define LOCAL_ID (int(gl_SubgroupID) * SUBGROUP + int(gl_SubgroupInvocationID) & ID_BITS)
#define shuffle_xor(x, mask) subgroupShuffleXor(x, uint(mask))
#define SUBGROUP_BARRIER() subgroupBarrier()
#else
#define LOCAL_ID (int(gl_LocalInvocationID.x) & ID_BITS)
#endif
#define GROUP_ID int(gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x)
#define GLOBAL_ID (GROUP_ID * GROUP + LOCAL_ID)
#define BARRIER() barrier()
#define GLOBAL_BARRIER() barrier()
#define RAISE atomicMax
#define UNROLL [[unroll]]
#define NO_UNROLL [[dont_unroll]]
#define PRECISE precise

#define QUAD_WORD(array, quad, i) array[(quad) + ((i) >> 2)][(i) & 3]
#define QUAD_FLOAT QUAD_WORD

#define float2 vec2
#define float4 vec4
#define uint2 uvec2
#define uint4 uvec4
#define to_float float
#define to_int int
#define to_uint uint
#define make2 vec2
#define make4 vec4
#define splat4 vec4
#define make_uint2 uvec2
#define make_uint4 uvec4
#define as_float uintBitsToFloat
#define as_float4 uintBitsToFloat
#define as_uint floatBitsToUint
#define as_uint4 floatBitsToUint
#define fabs abs
#define fmax max
#define fmin min
#define rint roundEven
#define rsqrt inversesqrt
#define fast_exp2 exp2
#define fast_recip(x) (1.0 / (x))
#define unpack_halves unpackHalf2x16

// Vulkan lets packHalf2x16 round towards zero, and RADV's does. Where it MAY_TRUNCATE, these round by themselves.
// They select rather than branch: with a branch, NVIDIA's compiler makes the matrix scan a seventh slower.
layout(constant_id = 1) const int MAY_TRUNCATE = 1;
uint pack_halves(float first, float second) {
    const uvec2 bits = as_uint(vec2(first, second)), size = bits & 0x7fffffffu;
    const uvec2 normal = (size + 0xfffu + (size >> 13 & 1u) >> 13) - (112u << 10), small = uvec2(rint(as_float(min(size, 0x38800000u)) * 16777216.0));
    const uvec2 finite = mix(min(normal, 0x7c00u), small, lessThan(size, uvec2(0x38800000u)));
    const uvec2 halves = mix(finite, uvec2(0x7e00u), greaterThan(size, uvec2(0x7f800000u))) | (bits >> 16 & 0x8000u);
    return mix(packHalf2x16(vec2(first, second)), halves.x | halves.y << 16, MAY_TRUNCATE != 0);
}
// Cheaper, for operands in float16's range: a tie may go either way, and a subnormal towards zero.
uint operand_halves(float first, float second) {
    const uvec2 bits = as_uint(vec2(first, second));
    return packHalf2x16(MAY_TRUNCATE != 0 ? as_float(mix(bits + 0x1000u & 0xffffe000u, bits, isnan(vec2(first, second)))) : vec2(first, second));
}

#include "../../kernels/include/buffers.h"

// The index of the word, or run of 2 or 4 words, that holds element i.
#define WORD(x, i, words) (uint(p.x##_at + (i)) / uint(4 * (words) / TYPE_BYTES(x##_type)))

#define ELEMENT_BITS(x) (0xffffffffu >> (32 - 8 * TYPE_BYTES(x##_type)))

#define BINDING(index, x, access)                                                               \
    layout(binding = index) access buffer x##_block1 { uint x##_words[]; };                     \
    layout(binding = index) access buffer x##_block2 { uvec2 x##_pairs[]; };                    \
    layout(binding = index) access buffer x##_block4 { uvec4 x##_quads[]; };                    \
    uint x##_bits(int i) {                                                                      \
        return x##_words[WORD(x, i, 1)] >> (((p.x##_at + i) * TYPE_BYTES(x##_type) & 3) * 8);   \
    }                                                                                           \
    int x##_load_int(int i) {                                                                   \
        const int bits = int(x##_bits(i));                                                      \
        return x##_type == TYPE_I32 ? bits : x##_type == TYPE_I8 ? bits << 24 >> 24 : bits & 255; \
    }                                                                                           \
    float x##_load1(int i) {                                                                    \
        const uint bits = x##_bits(i);                                                          \
        if (x##_type == TYPE_F32) return as_float(bits);                                        \
        if (x##_type == TYPE_I32) return float(int(bits));                                      \
        if (TYPE_BYTES(x##_type) == 2) return unpack2(x##_type, bits)[0];                       \
        return unpack_byte(x##_type, bits);                                                     \
    }                                                                                           \
    vec4 x##_load4(int i) {                                                                     \
        if (x##_type == TYPE_F32) return as_float4(x##_quads[WORD(x, i, 4)]);                   \
        if (x##_type == TYPE_I32) return vec4(ivec4(x##_quads[WORD(x, i, 4)]));                 \
        if (TYPE_BYTES(x##_type) == 2) return unpack4(x##_type, x##_pairs[WORD(x, i, 2)]);      \
        return unpack_bytes(x##_type, x##_words[WORD(x, i, 1)]);                                \
    }

#define READS(index, x) BINDING(index, x, readonly)

// A lone 8-bit or 16-bit element shares its word with one that another invocation may be writing. Two
// atomics replace it and leave the neighbour alone, with the same result in any order.
#define WRITES(index, x)                                                                        \
    BINDING(index, x, )                                                                         \
    void x##_store_bits(int i, uint bits) {                                                     \
        if (TYPE_BYTES(x##_type) == 4) {                                                        \
            x##_words[WORD(x, i, 1)] = bits;                                                    \
        } else {                                                                                \
            const int shift = ((p.x##_at + i) * TYPE_BYTES(x##_type) & 3) * 8;                  \
            atomicAnd(x##_words[WORD(x, i, 1)], ~(ELEMENT_BITS(x) << shift));                   \
            atomicOr(x##_words[WORD(x, i, 1)], bits << shift);                                  \
        }                                                                                       \
    }                                                                                           \
    void x##_store1(int i, float value) {                                                       \
        x##_store_bits(i, x##_type == TYPE_F32 ? as_uint(value) : pack2(x##_type, value, 0.0)); \
    }                                                                                           \
    void x##_store4(int i, vec4 value) {                                                        \
        if (x##_type == TYPE_F32) x##_quads[WORD(x, i, 4)] = as_uint4(value);                   \
        else x##_pairs[WORD(x, i, 2)] = pack4(x##_type, value);                                 \
    }

#define LDB(x, i) (x##_bits(i) & ELEMENT_BITS(x))
#define STB(x, i, v) x##_store_bits(i, v)
#define LD(x, i) x##_load1(i)
#define LD4(x, i) x##_load4(i)
#define LDI(x, i) x##_load_int(i)
#define LDW(x, i) x##_words[WORD(x, i, 1)]
#define LDW2(x, i) x##_pairs[WORD(x, i, 2)]
#define LDW4(x, i) x##_quads[WORD(x, i, 4)]
#define LDW4_PAST(x, i, n) x##_quads[WORD(x, i, 4) + uint(n)]
#define ST(x, i, v) x##_store1(i, v)
#define ST4(x, i, v) x##_store4(i, v)
#define STW(x, i, v) LDW(x, i) = (v)
#define STW_PAST(x, i, n, v) x##_words[WORD(x, i, 1) + uint(n)] = (v)
#define STW2(x, i, v) LDW2(x, i) = (v)
#define STW4(x, i, v) LDW4(x, i) = (v)
