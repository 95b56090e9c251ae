// Sums and maxima over a team: TEAM adjacent invocations, a power of two. The whole group makes each call.
// The kernel declares the shared array `team_values`, of 2 * GROUP float2.

#define TEAM_LANE (LOCAL_ID & (TEAM - 1))
#define TEAM_FAN (TEAM >= 256 ? 16 : TEAM >= 32 ? 8 : 1)

INLINE float2 team_joined(float2 a, float2 b, bool largest) { return largest ? fmax(a, b) : a + b; }

// Every member gets the result, with the same bits.
INLINE float2 over_team(CONTEXT float2 value, bool largest) {
    if (TEAM == 1) return value;
    const int first = LOCAL_ID - TEAM_LANE;
    team_values[LOCAL_ID] = value;
    BARRIER();
    if (TEAM_LANE < TEAM_FAN) {
        for (int i = TEAM_FAN; i < TEAM; i += TEAM_FAN) value = team_joined(value, team_values[LOCAL_ID + i], largest);
        team_values[GROUP + LOCAL_ID] = value;
    }
    BARRIER();
    value = team_values[GROUP + first];
    for (int i = 1; i < TEAM_FAN; i++) value = team_joined(value, team_values[GROUP + first + i], largest);
    return value;
}

#define team_sum(value) over_team(PASS value, false)
#define team_max(value) over_team(PASS value, true)
