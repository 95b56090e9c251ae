// x = x * factor + step, 8 * rounds times over, on CHAINS independent vectors that stay in registers:
// the most float32 arithmetic that a device does. An invocation stores one sum in result [items].

#ifdef HAS_CPU
#define Vector float16
#define spread(x) ((float16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15) + (x))
#define quarter(x) (x.lo.lo + x.lo.hi + x.hi.lo + x.hi.hi)
#else
#define Vector float4
#define spread(x) (make4(0.0f, 1.0f, 2.0f, 3.0f) + (x))
#define quarter(x) x
#endif

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    // No two lanes start equal, or the compiler would compute one for both.
    Vector x[CHAINS];
    UNROLL for (int c = 0; c < CHAINS; c++) x[c] = spread(to_float(LOCAL_ID + 16 * c));
    for (int i = 0; i < p.rounds; i++)
        UNROLL for (int j = 0; j < 8; j++)
            UNROLL for (int c = 0; c < CHAINS; c++) x[c] = x[c] * p.factor + p.step;
    UNROLL for (int c = 1; c < CHAINS; c++) x[0] += x[c];
    ST(result, GLOBAL_ID, dot(quarter(x[0]), splat4(1.0f)));
}
