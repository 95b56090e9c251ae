// The OpenCL side of the dialect that kernels are written in; shaders/include/vulkan.glsl is the other.
// docs/architecture.md describes it.

#define INLINE static inline __attribute__((always_inline))
// A function that touches buffers, scalars or shared arrays is declared `f(CONTEXT int x)` and
// called `f(PASS x)`. With no other argument, that is `f(CONTEXT_ONLY)` and `f(PASS_ONLY)`.
#define CONTEXT CONTEXT_PARAMETERS,
#define PASS CONTEXT_ARGUMENTS,
#define CONTEXT_ONLY CONTEXT_PARAMETERS
#define PASS_ONLY CONTEXT_ARGUMENTS
#define CONSTANT(name, value) enum { name = value };  // for the length of an array parameter
#define INOUT  // marks an array parameter that the function changes

#define KERNEL INLINE void kernel_body(CONTEXT_ONLY)
#define KERNEL_ENTRY                                                                              \
    __kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void KERNEL_NAME(KERNEL_PARAMETERS) { \
        KERNEL_SHARED                                                                             \
        if (get_num_groups(1) > 1 && GROUP_ID >= p.groups) return;                                \
        kernel_body(PASS_ONLY);                                                                   \
    }

#define LOCAL_ID ((int)get_local_id(0))
#define GROUP_ID ((int)(get_group_id(1) * get_num_groups(0) + get_group_id(0)))
#define GLOBAL_ID (GROUP_ID * GROUP + LOCAL_ID)
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
// Also orders a read of a buffer before another invocation's write to it.
#define GLOBAL_BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
// Raises an element of a shared uint array, which other invocations may be raising too.
#define RAISE(element, value) atomic_max(&(element), value)
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define PRECISE  // OpenCL never reassociates; GLSL must be told not to

// Word i from the start of a quad of a shared uint4 or float4 array. Assigning to a vector's component
// would rewrite all four. The types may alias, so that these accesses stay in order with whole quads'.
typedef uint __attribute__((may_alias)) QuadWord;
typedef float __attribute__((may_alias)) QuadFloat;
#define QUAD_WORD(array, quad, i) ((__local QuadWord*)(array))[4 * (quad) + (i)]
#define QUAD_FLOAT(array, quad, i) ((__local QuadFloat*)(array))[4 * (quad) + (i)]

#define to_float(x) ((float)(x))
#define to_int(x) ((int)(x))
#define to_uint(x) ((uint)(x))
#define make2(a, b) ((float2)(a, b))
#define make4(a, b, c, d) ((float4)(a, b, c, d))
#define splat4(a) ((float4)(a))
#define make_uint2(a, b) ((uint2)(a, b))
#define make_uint4(a, b, c, d) ((uint4)(a, b, c, d))

#ifdef __NV_CL_C_VERSION
INLINE float2 unpack_halves(uint word) {
    float low, high;
    asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(low), "=f"(high) : "r"(word));
    return make2(low, high);
}
INLINE uint pack_halves(float first, float second) {
    uint word;
#ifdef HAS_MATRIX
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
#else
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(word) : "f"(first), "f"(second));
#endif
    return word;
}
// These two are as accurate as GLSL's. Elsewhere the native_ functions promise nothing.
INLINE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
INLINE float fast_recip(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
#else
// Through a plain uint these would break the aliasing rules, and PoCL 3.0 then drops the store.
typedef union {
    uint word;
    ushort halves[2];
} HalfPair;
INLINE float2 unpack_halves(uint word) {
    HalfPair pair;
    pair.word = word;
    return vload_half2(0, (const half*)pair.halves);
}
INLINE uint pack_halves(float first, float second) {
    HalfPair pair;
    vstore_half2_rte(make2(first, second), 0, (half*)pair.halves);
    return pair.word;
}
INLINE float fast_exp2(float x) { return exp2(x); }
INLINE float fast_recip(float x) { return 1.0f / x; }
#endif

#define operand_halves pack_halves

#ifdef HAS_SUBGROUP
// Every lane of the subgroup must make the call.
INLINE float shuffle_xor(float x, int mask) {
    float y;
    asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(y) : "f"(x), "r"(mask));
    return y;
}
#define SUBGROUP_BARRIER() asm volatile("bar.warp.sync -1;" ::: "memory")
#endif

#ifdef HAS_DOT
// `sum` plus the four products of signed bytes.
INLINE int dot_bytes(uint a, uint b, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}
#endif

#include "buffers.h"

#define ADDRESS(x, i) (x + (long)(p.x##_at + (i)) * TYPE_BYTES(x##_type))

INLINE int load_int(__global const uchar* at, int type) {
    return type == TYPE_I32 ? *(__global const int*)at : type == TYPE_I8 ? (char)*at : *at;
}
INLINE float load1(__global const uchar* at, int type) {
    if (type == TYPE_F32) return *(__global const float*)at;
    if (type == TYPE_I32) return load_int(at, type);
    if (TYPE_BYTES(type) == 2) return unpack2(type, *(__global const ushort*)at).x;
    return unpack_byte(type, *at);
}
INLINE float4 load4(__global const uchar* at, int type) {
    if (type == TYPE_F32) return *(__global const float4*)at;
    if (type == TYPE_I32) return convert_float4(*(__global const int4*)at);
    if (TYPE_BYTES(type) == 2) return unpack4(type, *(__global const uint2*)at);
    return unpack_bytes(type, *(__global const uint*)at);
}
INLINE void store1(__global uchar* at, int type, float value) {
    if (type == TYPE_F32) *(__global float*)at = value;
    else *(__global ushort*)at = (ushort)pack2(type, value, 0.0f);
}
INLINE void store4(__global uchar* at, int type, float4 value) {
    if (type == TYPE_F32) *(__global float4*)at = value;
    else *(__global uint2*)at = pack4(type, value);
}

INLINE uint load_bits(__global const uchar* at, int bytes) {
    return bytes == 4 ? *(__global const uint*)at : bytes == 2 ? *(__global const ushort*)at : *at;
}
INLINE void store_bits(__global uchar* at, int bytes, uint bits) {
    if (bytes == 4) *(__global uint*)at = bits;
    else if (bytes == 2) *(__global ushort*)at = (ushort)bits;
    else *at = (uchar)bits;
}

#define LDB(x, i) load_bits(ADDRESS(x, i), TYPE_BYTES(x##_type))
#define STB(x, i, v) store_bits(ADDRESS(x, i), TYPE_BYTES(x##_type), v)
#define LD(x, i) load1(ADDRESS(x, i), x##_type)
#define LD4(x, i) load4(ADDRESS(x, i), x##_type)
#define LDI(x, i) load_int(ADDRESS(x, i), x##_type)
#define LDW(x, i) (*(__global const uint*)ADDRESS(x, i))
#define LDW2(x, i) (*(__global const uint2*)ADDRESS(x, i))
#define LDW4(x, i) (*(__global const uint4*)ADDRESS(x, i))
#define LDW4_PAST(x, i, n) (((__global const uint4*)ADDRESS(x, i))[n])
#define ST(x, i, v) store1(ADDRESS(x, i), x##_type, v)
#define ST4(x, i, v) store4(ADDRESS(x, i), x##_type, v)
#define STW(x, i, v) (*(__global uint*)ADDRESS(x, i) = (v))
#define STW_PAST(x, i, n, v) (((__global uint*)ADDRESS(x, i))[n] = (v))
#define STW2(x, i, v) (*(__global uint2*)ADDRESS(x, i) = (v))
#define STW4(x, i, v) (*(__global uint4*)ADDRESS(x, i) = (v))
