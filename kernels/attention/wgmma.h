// Hopper's asynchronous matrix products. A warpgroup, four adjacent subgroups, makes 64 x 64 sums of a
// depth of 16. Each subgroup has 16 of the rows: A as in mma_words.h, and C as eight tiles of eight
// columns, four floats to a lane. Operands are of q's type.
//
// The shared array `stage` holds panels: 64 rows of 64 operands, whose quad i lies at i ^ row % 8. Panels
// start on multiples of 1,024 bytes, from the quad FIRST_PANEL on. `at` counts quads, without that shuffle.

#include "mma_words.h"

#define PANEL_QUADS 512
// Quad i of a row that runs through adjacent panels.
#define IN_PANELS(row, i) (to_uint(i) / 8 * PANEL_QUADS + (row) * 8 + (((i) ^ (row)) & 7))

#define FIRST_PANEL (-SHARED_ADDRESS(stage, 0) % 1024u / 16u)
// NVIDIA's OpenCL has no option for this target, but its assembler takes the directive inside a kernel.
#define USE_WARPGROUPS() asm volatile(".target sm_90a")

INLINE ulong panel_descriptor(__local uint4* stage, int at) {
    // The shuffle of 128 bytes, 64 quads from each eight rows to the next, and the first quad.
    return as_ulong(make_uint2((64u << 16 | (SHARED_ADDRESS(stage, 0) & 0x3ffffu) / 16u) + at, 1u << 30 | 64u));
}

#define SUMS4(kind, i) kind(c[i]), kind(c[i + 1]), kind(c[i + 2]), kind(c[i + 3])
#define SUMS16(kind, i) SUMS4(kind, i), SUMS4(kind, i + 4), SUMS4(kind, i + 8), SUMS4(kind, i + 12)
#define TYPED_PRODUCT(types, kind, operands, ...)                                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." types " {%0, %1, %2, %3, %4, %5, %6, %7, %8, " \
                 "%9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, "  \
                 "%27, %28, %29, %30, %31}, " operands ";" : SUMS16(kind, 0), SUMS16(kind, 16) : __VA_ARGS__)
#define PRODUCT(...) { if (q_type == TYPE_F16) TYPED_PRODUCT("f16.f16", __VA_ARGS__); else TYPED_PRODUCT("bf16.bf16", __VA_ARGS__); }

// Starts c = a b^T, plus c if `adds`, for 16 columns of two panels.
INLINE void multiply_panels(CONTEXT float* c, int a, int b, bool adds) {
    const ulong left = panel_descriptor(stage, a), right = panel_descriptor(stage, b);
    if (adds) PRODUCT("+f", "%32, %33, 1, 1, 1, 0, 0", "l"(left), "l"(right))
    else PRODUCT("=f", "%32, %33, 0, 1, 1, 0, 0", "l"(left), "l"(right))
}

// Starts c += a b, for 16 rows of a panel.
INLINE void multiply_words(CONTEXT float* c, const uint* a, int b) {
    PRODUCT("+f", "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(panel_descriptor(stage, b)))
}

#define BEGIN_PRODUCTS() asm volatile("wgmma.fence.sync.aligned;" ::: "memory")
#define END_PRODUCTS() asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory")
#define AWAIT_PRODUCTS() asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory")
// These keep the compiler from moving a use of x across the instructions above.
#define PIN(x) asm volatile("" : "+f"(x)::"memory")
#define PIN_WORD(x) asm volatile("" : "+r"(x)::"memory")

// Starts to copy a quad to shared memory, or zeros if it is not `wanted`.
#define START_COPY(at, source, wanted) \
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SHARED_ADDRESS(stage, at)), "l"(source), "r"((wanted) ? 16 : 0) : "memory")
// After the first of these and a barrier, products see what the invocation has stored, and after the second
// also what it has copied.
#define PUBLISH_STORES() asm volatile("fence.proxy.async.shared::cta;" ::: "memory")
#define AWAIT_COPIES() asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory")
