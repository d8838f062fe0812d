// How tokens are assigned to experts.

// Columns that one block multiplies by one expert. A column is a token, or for routed products an
// index into the list of (token, expert) assignments, which is sorted by expert.
struct alignas(16) Item {
    u32 expert, first, count, unused;
};

struct alignas(16) Assignment {
    u32 token;
    u32 part;  // token * ACTIVE_EXPERTS + rank: the row that takes the expert's result.
    float weight;
    u32 unused;
};

struct Choice {
    u32 expert;
    float weight;
};

// A whole warp picks a token's experts from its router logits. Lane r gets the r-th best; ties go
// to the lower index, and NaN still yields distinct valid experts.
DEVICE Choice choose_experts(const float* logits, int lane) {
    constexpr int EACH = ceil_div(EXPERTS, 32);
    u32 keys[EACH];
    UNROLL for (int i = 0; i < EACH; i++)
        keys[i] = i * 32 + lane < EXPERTS ? max(ordered_bits(__ldcg(logits + i * 32 + lane)), 1u) : 0;
    Choice mine = {0, 0.f};
    float first = 0.f, total = 0.f;
    UNROLL for (int rank = 0; rank < ACTIVE_EXPERTS; rank++) {
        u32 best = 0, expert = EXPERTS;
        UNROLL for (int i = 0; i < EACH; i++) best = max(best, keys[i]);
        best = __reduce_max_sync(ALL_LANES, best);
        UNROLL for (int i = EACH - 1; i >= 0; i--) if (keys[i] == best) expert = i * 32 + lane;
        expert = __reduce_min_sync(ALL_LANES, expert);
        UNROLL for (int i = 0; i < EACH; i++) if (i * 32 + lane == expert) keys[i] = 0;
        float logit = __uint_as_float(best ^ (best >> 31 ? 0x80000000u : 0xffffffffu));
        if (rank == 0) first = logit;
        float share = __expf(logit - first);
        total += share;
        if (lane == rank) mine = {expert, share};
    }
    mine.weight /= total;
    return mine;
}
