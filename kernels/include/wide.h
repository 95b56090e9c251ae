// Built-in functions on vectors of 512 bits. Kernels call them only through these.
//
// On an x86 CPU with AVX-512 that its LLVM does not know, such as Zen 4, PoCL 3.0 compiles for AVX2
// but links its AVX-512 library. The two pass such vectors differently, and the compiler hangs or
// aborts. So a kernel compiled without AVX-512 passes halves, or calls nothing.

#if defined(__clang__) && defined(__x86_64__) && !defined(__AVX512F__)
typedef float16 __attribute__((aligned(4), may_alias)) Unaligned16;
#define OVERLOADED INLINE __attribute__((overloadable))
OVERLOADED __global Unaligned16* unaligned16(__global const float* at) { return (__global Unaligned16*)at; }
OVERLOADED __private Unaligned16* unaligned16(__private const float* at) { return (__private Unaligned16*)at; }

#define READ16(at) (*unaligned16(at))
#define WRITE16(x, at) (*unaligned16(at) = (x))
#define READ_HALF16(at) ((float16)(vload_half8(0, at), vload_half8(1, at)))
#define WRITE_HALF16(x, at) (vstore_half8_rte((x).lo, 0, at), vstore_half8_rte((x).hi, 1, at))
#define CONVERT16(type, x) __builtin_convertvector(x, type##16)
#define APPLY16(function, x) ((float16)(function((x).lo), function((x).hi)))
#define ANY16(x) any((x).lo | (x).hi)
#else
#define READ16(at) vload16(0, at)
#define WRITE16(x, at) vstore16(x, 0, at)
#define READ_HALF16(at) vload_half16(0, at)
#define WRITE_HALF16(x, at) vstore_half16_rte(x, 0, at)
#define CONVERT16(type, x) convert_##type##16(x)
#define APPLY16(function, x) function(x)
#define ANY16(x) any(x)
#endif
