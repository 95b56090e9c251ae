// Arithmetic on words of two float16.

#ifdef GLSL
uint subtract_halves(uint a, uint b) {
    PRECISE const f16vec2 difference = unpackFloat2x16(a) - unpackFloat2x16(b);
    return packFloat2x16(difference);
}
uint fma_halves(uint a, uint b, uint c) { return packFloat2x16(fma(unpackFloat2x16(a), unpackFloat2x16(b), unpackFloat2x16(c))); }
#elif defined(cl_khr_fp16) && !defined(__NV_CL_C_VERSION)
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define subtract_halves(a, b) as_uint(as_half2(a) - as_half2(b))
#define fma_halves(a, b, c) as_uint(fma(as_half2(a), as_half2(b), as_half2(c)))
#else
INLINE uint subtract_halves(uint a, uint b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
INLINE uint fma_halves(uint a, uint b, uint c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}
#endif
