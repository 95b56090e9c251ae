// Sums and maxima over a team: TEAM adjacent invocations, a power of two. The whole group makes each call.
// The kernel declares the shared array `team_values`, of 2 * GROUP float2.

#define TEAM_LANE (LOCAL_ID & (TEAM - 1))
#define TEAM_FAN (TEAM >= 256 ? 16 : TEAM >= 32 ? 8 : 1)

// The first `sums` of the two values are added, and of the others the larger is taken.
INLINE float2 team_joined(float2 a, float2 b, int sums) {
    return make2(sums > 0 ? a.x + b.x : fmax(a.x, b.x), sums > 1 ? a.y + b.y : fmax(a.y, b.y));
}

// Every member gets the result, with the same bits.
INLINE float2 over_team(CONTEXT float2 value, int sums) {
    if (TEAM == 1) return value;
    const int first = LOCAL_ID - TEAM_LANE;
    team_values[LOCAL_ID] = value;
    BARRIER();
    if (TEAM_LANE < TEAM_FAN) {
        for (int i = TEAM_FAN; i < TEAM; i += TEAM_FAN) value = team_joined(value, team_values[LOCAL_ID + i], sums);
        team_values[GROUP + LOCAL_ID] = value;
    }
    BARRIER();
    value = team_values[GROUP + first];
    for (int i = 1; i < TEAM_FAN; i++) value = team_joined(value, team_values[GROUP + first + i], sums);
    return value;
}

#define team_sum(value) over_team(PASS value, 2)
#define team_sum_and_max(value) over_team(PASS value, 1)
#define team_max(value) over_team(PASS value, 0)
