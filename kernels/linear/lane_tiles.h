// For matrix units that keep a tile as NVIDIA's mma.sync does, with weights as the A operand and x as B.

#include "../include/matrix.h"
#include "../include/quads.h"

// The element with a lane's j-th row of x, and the first or the second of a tile's two rows of weights.
#define ELEMENT_AT(j, second) (((j) & 1) | (j) >> 1 << LAYOUT_DIGIT(3) | (second) << LAYOUT_DIGIT(7))

// The words are the top left, bottom left, top right and bottom right pairs.
INLINE MatrixA matrix_of_words(uint4 words) {
#ifdef GLSL
    MatrixA a;
    EACH(e, ELEMENTS) OPERAND_ELEMENT(a, e) = unpackFloat2x16(word_of(words, layout_index(e, 4) / 8 + layout_index(e, 0) / 4))[e % 2];
    return a;
#else
    return words;
#endif
}
