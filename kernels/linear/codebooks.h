// Looks quads of weights up in the buffer `codebook`; linattn/operators/linear/tables.py is the host's side.
//
// An entry is one quad, or two. A quad is a word of four magnitudes, each plus ZERO, and all the first quads
// come before the second ones. IQ1 has both in one word: in the low and the high halves of its bytes, as 0, 1, 2
// for -1, 0, 1.
//
// Lanes read entries at random, which shared memory serves much sooner than a cache. So unless SHARED_WORDS is 0,
// a kernel calls share_codebook, and passes a barrier before it decodes.
//
// The macros take words, or a CPU's vectors of words.

#include "../include/quads.h"
#include "layouts.h"

#define HAS_CODEBOOK (TABLE >= IQ1)
#define EXTRA_BITS (TABLE == IQ1 ? 4 : TABLE == IQ2_S ? 2 : TABLE == IQ2_XS || TABLE == IQ3_S ? 1 : 0)  // of an index
#define ITEM_EXTRA_BITS (4 * LOW * EXTRA_BITS)
#define SCALE_DIVISOR (TABLE == IQ3_S ? 1.0f : TABLE == IQ3_XXS ? 4.0f : 8.0f)
#define EACH_BYTE(byte) (0x01010101u * to_uint(byte))

// Of an item's quad q: which of its indices it has, and then its place in `codebook`. `low` is that index's word.
#define INDEX_OF(q) (LOW == 2 ? (q) : (q) / 2)
#define EXTRA_OF(extras, q) ((extras) >> (EXTRA_BITS * INDEX_OF(q)) & (1u << EXTRA_BITS) - 1u)
#define SECOND_QUADS (LOW == 2 || TABLE == IQ1 ? 0u : 256u << EXTRA_BITS)
#define ENTRY_OF(low, extras, q) \
    (((low) >> (INDEX_OF(q) % 4 * 8) & 255u) + ((EXTRA_OF(extras, q) & 7u) << 8) + to_uint((q) % 2) * SECOND_QUADS)

// The quad's bytes, ZERO too large, from its word there. Each byte of `signs` is 0 or 1.
#define IQ1_BYTES(word, extras, q) \
    ((((word) >> ((q) % 2 * 4) & 0x03030303u) << 3) + EACH_BYTE(ZERO - 7) - (EXTRA_OF(extras, q) >> 3) * 0x02020202u)
// IQ3_S has only odd magnitudes, whose last bit stays.
#define SIGNED_BYTES(word, signs) \
    (TABLE == IQ3_S ? (word) ^ (signs) * to_uint(2 * ZERO - 2) : ((word) ^ (signs) * to_uint(2 * ZERO - 1)) + (signs))

INLINE void share_codebook(CONTEXT_ONLY) {
    if (SHARED_WORDS == 0) return;
    for (int i = LOCAL_ID; i < SHARED_WORDS / 4; i += GROUP) {
        const uint4 words = LDW4(codebook, 4 * i);
        EACH(n, 4) shared_codebook[4 * i + n] = word_of(words, n);
    }
}

INLINE uint codebook_word(CONTEXT uint entry) {
    return SHARED_WORDS != 0 ? shared_codebook[entry] : LDW(codebook, to_int(entry));
}
