// A slice is what an invocation takes of a row at a time: one float on a GPU, and 16 adjacent ones on CPU OpenCL,
// where a work-group is one invocation. So one source serves both.
//
//   LD_SLICE(b, i, valid), ST_SLICE(b, i, valid, x)   of a buffer; only the first `valid` floats exist
//   LD_APART(b, i, step, valid), ST_APART(...)        the same, with the floats `step` apart
//   LD_SCRATCH(b, i), ST_SCRATCH(b, i, x)             a whole slice of float32, in far less code for a driver to fold
//   SHARED_SLICE(array, i)                            from float i of a shared float4 array, to read or assign
//   ASK_AHEAD(b, i, count)                            on a CPU, asks the cache for elements, which need not exist

#include "../include/gates.h"
#include "../include/quads.h"

#ifdef HAS_CPU
#include "../include/vectors.h"

#define SLICE 16
#define Slice float16
#define splat(x) ((float16)(x))
#define sum_of sum16
#define LD_SLICE LD16
#define ST_SLICE ST16
#define LD_SCRATCH(b, i) LD16(b, i, 16)
#define ST_SCRATCH(b, i, x) ST16(b, i, 16, x)
#define LD_APART(b, i, step, valid) load16(ADDRESS(b, i), b##_type, step, valid)
#define ST_APART(b, i, step, valid, x)                                                      \
    {                                                                                       \
        const Lanes apart = {x};                                                            \
        for (int l = 0; l < min(valid, 16); l++) ST(b, (i) + l * (step), apart.lanes[l]);   \
    }
typedef float16 __attribute__((aligned(4), may_alias)) SharedSlice;
#define SHARED_SLICE(array, i) (*(__local SharedSlice*)((__local QuadFloat*)(array) + (i)))
#define ASK_AHEAD(b, i, count) for (int l = 0; l < (count); l += 16) PREFETCH(ADDRESS(b, (i) + l))

// Arrays of slices are in memory anyway, so long loops over them stay loops.
#define EACH_TOKEN(t, count) NO_UNROLL for (int t = 0; t < (count); t++)

INLINE float float_of(Slice x, int l) {
    const Lanes all = {x};
    return all.lanes[l];
}
INLINE Slice exp_of(Slice x) {
    const Slice power = x * LOG2_E;
    return power < -125.0f ? splat(0.0f) : power_of_two16(power > 125.0f ? splat(125.0f) : power);
}
INLINE Slice floor_of_gates(Slice x) { return x < LOWEST_GATE ? splat(LOWEST_GATE) : x; }

#else

#define SLICE 1
#define Slice float
#define splat(x) (x)
#define sum_of(x) (x)
#define float_of(x, l) (x)
#define LD_SLICE(b, i, valid) ((valid) > 0 ? LD(b, i) : 0.0f)
#define ST_SLICE(b, i, valid, x) { if ((valid) > 0) ST(b, i, x); }
#define LD_SCRATCH(b, i) as_float(LDW(b, i))
#define ST_SCRATCH(b, i, x) STW(b, i, as_uint(x))
#define LD_APART(b, i, step, valid) LD_SLICE(b, i, valid)
#define ST_APART(b, i, step, valid, x) ST_SLICE(b, i, valid, x)
#define SHARED_SLICE(array, i) QUAD_FLOAT(array, 0, i)
#define ASK_AHEAD(b, i, count)
#define EACH_TOKEN EACH
#define exp_of gate_exp
#define floor_of_gates floor_gate

#endif

#define EACH_SLICE(d, width) NO_UNROLL for (int d = LOCAL_ID * SLICE; d < (width); d += GROUP * SLICE)
