// Names for the fields of a `Layout` (linattn/operators/linear/layout.py).

// Scales
#define HALF_SCALE 1
#define HALF_SCALE_AND_OFFSET 2
#define BYTE_SCALE_AND_MINIMUM 3
#define TWO_BYTE_SCALES 4
#define TWO_NIBBLE_PAIRS 5
#define ODD_NIBBLE 6
#define TWO_ODD_NIBBLES 7
#define EXPONENT 8
#define TWO_FLOAT8 9

// Tables. From IQ1 on they are codebooks.
#define IQ4 1
#define E2M1 2
#define IQ1 3
#define IQ2_XXS 4
#define IQ2_XS 5
#define IQ2_S 6
#define IQ3_XXS 7
#define IQ3_S 8

// Half of the unsigned E4M3 number in a word's low byte. The code of NaN gives 0.
INLINE float float8_half(uint word) { return (word & 255u) == 127u ? 0.0f : 0.5f * unpack_byte(TYPE_FP8, word & 127u); }
