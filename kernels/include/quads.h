// Four adjacent elements of which only the first `n` exist; the rest read as zero. n may be any
// integer. With the constant ALIGNED, rows are whole quads and one access moves all four.

#define LD_QUAD(b, i, n)                                                                       \
    (ALIGNED != 0 ? ((n) > 0 ? LD4(b, i) : splat4(0.0f))                                       \
                  : make4((n) > 0 ? LD(b, i) : 0.0f, (n) > 1 ? LD(b, (i) + 1) : 0.0f,          \
                          (n) > 2 ? LD(b, (i) + 2) : 0.0f, (n) > 3 ? LD(b, (i) + 3) : 0.0f))

#define ST_QUAD(b, i, n, value)                    \
    {                                              \
        const float4 quad_ = value;                \
        if (ALIGNED != 0) {                        \
            if ((n) > 0) ST4(b, i, quad_);         \
        } else {                                   \
            if ((n) > 0) ST(b, i, quad_.x);        \
            if ((n) > 1) ST(b, (i) + 1, quad_.y);  \
            if ((n) > 2) ST(b, (i) + 2, quad_.z);  \
            if ((n) > 3) ST(b, (i) + 3, quad_.w);  \
        }                                          \
    }

#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

INLINE float4 first_of(float4 x, int count) {
    return make4(count > 0 ? x.x : 0.0f, count > 1 ? x.y : 0.0f, count > 2 ? x.z : 0.0f, count > 3 ? x.w : 0.0f);
}

INLINE float sum4(float4 a) { return (a.x + a.y) + (a.z + a.w); }
INLINE float max4(float4 a) { return fmax(fmax(a.x, a.y), fmax(a.z, a.w)); }
INLINE float part4(float4 a, int i) { return i == 0 ? a.x : i == 1 ? a.y : i == 2 ? a.z : a.w; }
INLINE uint word_of(uint4 words, int i) { return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w; }
