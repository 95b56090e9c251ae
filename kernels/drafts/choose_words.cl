// Gives words of a table the values that go with the counts of accepted drafts.
//
//   words  the table, and from p.first on p.items choices of 12 words each: the word to change, or -1; the place
//          of a count in `accepted`; padding; and from the fifth word on, a value for each count from 0 to 7
//
// An invocation owns a choice.

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const int at = p.first + 12 * GLOBAL_ID, word = LDI(words, at);
    if (word < 0) return;
    const int count = clamp(LDI(accepted, LDI(words, at + 1)), 0, 7);
    STW(words, word, LDW(words, at + 4 + count));
}
