// next_state [rows, channels, p.past] = the journal's last p.past inputs before each row's cursor,
// and next_cursor = cursor.
// `known` [rows] counts how many of those the sequence has had; the others are zero.
// An invocation owns one element.

#include "../include/journal.h"

KERNEL {
    if (GLOBAL_ID >= p.items) return;
    const int age = p.past - GLOBAL_ID % p.past, channel = GLOBAL_ID / p.past % p.channels;
    const int row = GLOBAL_ID / p.past / p.channels;
    const int at = journal_slot(PASS row, p.slots - age) + JOURNAL_INPUTS + channel;
    ST(next_state, GLOBAL_ID, age <= LDI(known, row) ? LD(journal, at) : 0.0f);
    if (channel == 0 && age == 1) STW(next_cursor, row, LDW(cursor, row));
}
