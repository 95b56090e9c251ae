// Copies experts from the host's memory to their slots in a cache, as `fetches` (experts_assign.cl) lists them.
//
//   source [p.experts, p.words], the experts from p.first_expert on     cache [slots, p.words]
//
// The copies are cut into chunks, of which the launch takes those from the share p.start to the share p.stop.
// A work-group owns every p.groups-th of those.

#include "../include/quads.h"

#define AT_ONCE 4  // loads in flight
#define WIDTH (ALIGNED != 0 ? 4 : 1)  // words in each
#define CHUNK (AT_ONCE * GROUP * WIDTH)

KERNEL {
    const int each = CEIL_DIV(p.words, CHUNK);
    const float chunks = to_float(LDI(fetches, 0) * each);
    NO_UNROLL for (int chunk = to_int(chunks * p.start) + GROUP_ID; chunk < to_int(chunks * p.stop); chunk += p.groups) {
        const uint2 fetch = LDW2(fetches, 2 + chunk / each * 2);
        const int expert = to_int(fetch.x) - p.first_expert, first = chunk % each * CHUNK + LOCAL_ID * WIDTH;
        if (expert >= 0 && expert < p.experts) {
            uint4 values[AT_ONCE];
            EACH(i, AT_ONCE) {
                const int at = expert * p.words + min(first + i * GROUP * WIDTH, p.words - WIDTH);
                values[i] = ALIGNED != 0 ? LDW4(source, at) : make_uint4(LDW(source, at), 0u, 0u, 0u);
            }
            EACH(i, AT_ONCE) if (first + i * GROUP * WIDTH < p.words) {
                const int at = to_int(fetch.y) * p.words + first + i * GROUP * WIDTH;
                if (ALIGNED != 0) STW4(cache, at, values[i]);
                else STW(cache, at, values[i].x);
            }
        }
    }
}
