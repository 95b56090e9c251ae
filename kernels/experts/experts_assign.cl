// Finds slots in a cache for the experts that some tiles need, or with no `routes` for all, and lists those that
// have to be fetched. The slots that have gone unused the longest are taken. There must be enough of them.
//
//   routes     [p.tiles, p.pitch]: each tile's expert comes first, or -1
//   directory  the clock, the experts needed so far, those fetched, and padding; then for each of p.slots the word
//              of its expert in the maps, or -1; then the clock at its last use; and then each matrix's map,
//              which has the slot of each of its p.experts, or -1
//   own        the first word of this matrix's map
//   fetches    their number, padding, and then pairs of an expert and its slot
//
// With p.scans the experts are those of a prompt, which needs nearly all, and so tells nothing of which are needed
// often. They keep their ages, and those that take another's slot are the first to go again.
//
// There is one work-group. An invocation owns a stretch of at most 32 experts, and every GROUP-th slot.

#include "../include/quads.h"

#define OWNERS 4
#define STAMPS (OWNERS + p.slots)
#define EMPTY_AGE 0xffffffffu
#define SCANNED_AGE 0x40000000u
#define AT_ONCE 32  // slots that a round takes, of the oldest that each invocation has
#define IN_FLIGHT 12  // slots whose loads do not wait for each other
#define EACH_MEMBER(i) for (int eighth = 0; eighth < GROUP; eighth += 8) UNROLL for (int n = 0, i = eighth; n < 8; n++, i++)

// The oldest of this invocation's slots that may be taken: its age, which is 0 if there is none, its number and its owner.
INLINE uint4 oldest_slot(CONTEXT int map, uint now) {
    uint4 oldest = make_uint4(0u, 0u, 0u, 0u);
    NO_UNROLL for (int first = LOCAL_ID; first < p.slots; first += IN_FLIGHT * GROUP) {
        int owners[IN_FLIGHT];
        uint stamps[IN_FLIGHT];
        EACH(i, IN_FLIGHT) {
            const int slot = first + i * GROUP < p.slots ? first + i * GROUP : first;
            owners[i] = LDI(directory, OWNERS + slot);
            stamps[i] = LDW(directory, STAMPS + slot);
        }
        EACH(i, IN_FLIGHT) if (first + i * GROUP < p.slots) {
            const int e = owners[i] - map;
            uint age = owners[i] < 0 ? EMPTY_AGE : max(now - stamps[i], 1u);
            if (e >= 0 && e < p.experts) {
                if (p.scans != 0) age = 1u;  // the prompt's next rows may need it
                if (needed[e] != 0u) age = 0u;
            }
            if (age > oldest.x) oldest = make_uint4(age, to_uint(first + i * GROUP), to_uint(owners[i]), 0u);
        }
    }
    return oldest;
}

KERNEL {
    const int map = LDI(own, 0), stretch = CEIL_DIV(p.experts, GROUP);
    const int first = LOCAL_ID * stretch, end = min(p.experts, first + stretch);
    const uint4 counters = LDW4(directory, 0);
    const uint now = counters.x + 1u;
    for (int e = LOCAL_ID; e < p.experts; e += GROUP) needed[e] = HAS(routes) ? 0u : 1u;
    BARRIER();
    if (HAS(routes)) for (int tile = LOCAL_ID; tile < p.tiles; tile += GROUP) {
        const int e = LDI(routes, tile * p.pitch);
        if (e >= 0) RAISE(needed[e], 1u);
    }
    BARRIER();

    // Counts have the missing experts in their low half, and the needed ones in their high half.
    uint counts = 0u, absent = 0u, before = 0u, total = 0u;
    for (int e = first; e < end; e++) if (needed[e] != 0u) {
        const int slot = LDI(directory, map + e);
        if (slot >= 0 && p.scans == 0) STW(directory, STAMPS + slot, now);
        if (slot < 0) absent |= 1u << (e - first);
        counts += slot < 0 ? 0x10001u : 0x10000u;
    }
    found[LOCAL_ID] = counts;
    GLOBAL_BARRIER();
    EACH_MEMBER(i) {
        before += i < LOCAL_ID ? found[i] : 0u;
        total += found[i];
    }
    const int misses = to_int(total & 0xffffu);
    int place = to_int(before & 0xffffu);
    for (int e = first; e < end; e++) if ((absent >> (e - first) & 1u) != 0u) missing[place++] = e;
    uint4 oldest = make_uint4(0u, 0u, 0u, 0u);
    if (misses > 0) oldest = oldest_slot(PASS map, now);
    GLOBAL_BARRIER();

    int done = 0;
    NO_UNROLL for (int round = 0; round < misses && done < misses; round++) {
        found[LOCAL_ID] = oldest.x;
        BARRIER();
        int rank = 0, offered = 0;
        EACH_MEMBER(i) {
            rank += found[i] > oldest.x || (found[i] == oldest.x && i < LOCAL_ID) ? 1 : 0;
            offered += found[i] != 0u ? 1 : 0;
        }
        const int taken = min(min(misses - done, offered), AT_ONCE);
        if (rank < taken) {
            const int slot = to_int(oldest.y), e = missing[done + rank], owner = to_int(oldest.z);
            if (owner >= 0) STW(directory, owner, 0xffffffffu);
            STW(directory, map + e, oldest.y);
            STW(directory, OWNERS + slot, to_uint(map + e));
            STW(directory, STAMPS + slot, p.scans != 0 && owner >= 0 ? now - SCANNED_AGE : now);
            STW2(fetches, 2 + 2 * (done + rank), make_uint2(to_uint(e), oldest.y));
            if (done + taken < misses) oldest = oldest_slot(PASS map, now);
        }
        done += taken;
        BARRIER();
    }
    if (LOCAL_ID == 0) {
        STW(fetches, 0, to_uint(done));
        STW4(directory, 0, make_uint4(now, counters.y + (total >> 16), counters.z + to_uint(done), 0u));
    }
}
