// First half of sampling: each block summarises one segment of one output's logits, and finds its
// winner. Grid: (SEGMENTS, outputs).

constexpr int THREADS = 256, WARPS = THREADS / 32, EACH = SEGMENT_TOKENS / THREADS;
// Stands in for the logits past the vocabulary. Unlike infinity, it gives 0 when multiplied by 0.
constexpr float NO_LOGIT = -1e30f;

// A thread takes runs of four tokens. This is its i-th token's place in the segment.
DEVICE u32 place(int i) { return (i / 4 * THREADS + threadIdx.x) * 4 + i % 4; }

// Bit i: whether a bitmap of the vocabulary has the thread's i-th token.
DEVICE u32 own_bits(const u32* bitmap, u32 first) {
    u32 bits = 0;
    UNROLL for (int i = 0; i < EACH; i += 4)
        if (first + place(i) < VOCAB) bits |= (bitmap[(first + place(i)) / 32] >> place(i) % 32 & 15) << i;
    return bits;
}

DEVICE void spread_bias(float* of_segment, const SamplingInfo& sampling, u32 first) {
    UNROLL for (int i = 0; i < EACH; i++) of_segment[place(i)] = 0.f;
    __syncthreads();
    u32 low = 0, high = sampling.bias_count;
    while (low < high) {
        u32 middle = (low + high) / 2;
        if (sampling.logit_bias[middle].token < first) low = middle + 1; else high = middle;
    }
    for (u32 at = low + threadIdx.x; at < sampling.bias_count && sampling.logit_bias[at].token < first + SEGMENT_TOKENS; at += THREADS)
        of_segment[sampling.logit_bias[at].token - first] = sampling.logit_bias[at].value;
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel(SampleArgs args, u64* stamp) {
    __shared__ float logit_bias[SEGMENT_TOKENS];
    __shared__ Segment of_warps[WARPS];
    launch_dependents();
    SamplingInfo sampling = args.sampling[blockIdx.y];
    u32 first = blockIdx.x * SEGMENT_TOKENS, exists = 0;
    if (sampling.bias_count) spread_bias(logit_bias, sampling, first);
    UNROLL for (int i = 0; i < EACH; i += 4) exists |= ((1 << min(max((int)(VOCAB - first - place(i)), 0), 4)) - 1) << i;
    u32 allowed = sampling.forced >= 0 ? 0 : sampling.mask ? exists & own_bits(sampling.mask, first) : exists;
    u32 seen = sampling.seen ? own_bits(sampling.seen, first) : 0;
    float noise[EACH] = {};
    if (sampling.temperature > 0.f && allowed) UNROLL for (int i = 0; i < EACH; i++) noise[i] = gumbel(sampling.noise, first + place(i));
    await_inputs(stamp);

    u64 row = (u64)blockIdx.y * LOGIT_STRIDE + first;
    alignas(16) float logits[EACH] = {};
    UNROLL for (int i = 0; i < EACH; i += 4) if (exists >> i & 1) *(float4*)(logits + i) = *(const float4*)(args.logits + row + place(i));
    if (first + SEGMENT_TOKENS > VOCAB) UNROLL for (int i = 0; i < EACH; i++) logits[i] = exists >> i & 1 ? logits[i] : NO_LOGIT;
    Segment own = {0, NEG_INF, 0.f, 0.f, NEG_INF};
    UNROLL for (int i = 0; i < EACH; i++) own.peak = fmaxf(own.peak, logits[i]);
    own.peak = block_reduce(own.peak, Max(), NEG_INF);
    UNROLL for (int i = 0; i < EACH; i++) {
        float below = logits[i] - own.peak, share = fast_exp2(below * LOG2_E);
        own.total += share, own.weighted += share * below;
    }

    // From here on they are the tempered logits.
    if (seen) UNROLL for (int i = 0; i < EACH; i++)
        if (seen >> i & 1) logits[i] = logits[i] > 0.f ? logits[i] / sampling.repetition_penalty : logits[i] * sampling.repetition_penalty;
    if (sampling.bias_count) UNROLL for (int i = 0; i < EACH; i++) logits[i] += logit_bias[place(i)];
    float inverse = sampling.temperature > 0.f ? 1.f / sampling.temperature : 1.f, best = NEG_INF;
    u32 best_place = place(0);
    UNROLL for (int i = 0; i < EACH; i++) {
        logits[i] = allowed >> i & 1 ? logits[i] * inverse : NEG_INF;
        if (logits[i] + noise[i] > best) best = logits[i] + noise[i], best_place = place(i);
    }
    if (sampling.has_filters()) {
        UNROLL for (int i = 0; i < EACH; i += 4) if (exists >> i & 1) *(float4*)(args.tempered + row + place(i)) = *(const float4*)(logits + i);
        UNROLL for (int i = 0; i < EACH; i++) own.tempered_peak = fmaxf(own.tempered_peak, logits[i]);
        own.tempered_peak = warp_reduce(own.tempered_peak, Max());
    }

    u32 score = __reduce_max_sync(ALL_LANES, ordered_bits(best));
    own.winner = (u64)score << 32 | __reduce_max_sync(ALL_LANES, ordered_bits(best) == score ? ~(first + best_place) : 0);
    own.total = warp_reduce(own.total, Sum()), own.weighted = warp_reduce(own.weighted, Sum());
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
    __syncthreads();
    if (threadIdx.x) return;
    UNROLL for (int warp = 1; warp < WARPS; warp++) {
        Segment more = of_warps[warp];
        own.winner = max(own.winner, more.winner), own.tempered_peak = fmaxf(own.tempered_peak, more.tempered_peak);
        own.total += more.total, own.weighted += more.weighted;
    }
    args.segments[blockIdx.y * SEGMENTS + blockIdx.x] = own;
}
