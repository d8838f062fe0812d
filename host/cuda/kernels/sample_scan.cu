// First half of sampling: each block sums up one segment of one output's logits, and finds its
// winner. Grid: (SEGMENTS, outputs).

constexpr int THREADS = 256, EACH = SEGMENT_TOKENS / THREADS;

extern "C" __global__ void __launch_bounds__(THREADS) kernel(SampleArgs args, u64* stamp) {
    __shared__ float offsets[SEGMENT_TOKENS];
    release_successor();
    DrawInfo draw = args.draws[blockIdx.y];
    u32 first = blockIdx.x * SEGMENT_TOKENS;
    if (draw.offset_count) {
        UNROLL for (int i = 0; i < EACH; i++) offsets[i * THREADS + threadIdx.x] = 0.f;
        __syncthreads();
        u32 low = 0, high = draw.offset_count;
        while (low < high) {
            u32 middle = (low + high) / 2;
            if (draw.offsets[middle].token < first) low = middle + 1; else high = middle;
        }
        for (u32 at = low + threadIdx.x; at < draw.offset_count && draw.offsets[at].token < first + SEGMENT_TOKENS; at += THREADS)
            offsets[draw.offsets[at].token - first] = draw.offsets[at].value;
        __syncthreads();
    }
    // What each token's tempered logit gains: noise, or minus infinity if it is masked. This does
    // not depend on the logits, so it overlaps the head's product.
    float gains[EACH];
    UNROLL for (int i = 0; i < EACH; i++) {
        u32 token = first + i * THREADS + threadIdx.x;
        bool allowed = draw.forced < 0 && token < VOCAB && (!draw.mask || draw.mask[token / 32] >> token % 32 & 1);
        gains[i] = !allowed ? NEG_INF : draw.temperature > 0.f ? gumbel(draw.noise, token) : 0.f;
    }
    await_inputs(stamp);

    u64 row = (u64)blockIdx.y * LOGIT_STRIDE + first + threadIdx.x;
    auto exists = [&](int i) { return first + i * THREADS + threadIdx.x < VOCAB; };
    float logits[EACH], peak = NEG_INF;
    UNROLL for (int i = 0; i < EACH; i++) logits[i] = exists(i) ? args.logits[row + i * THREADS] : NEG_INF;
    UNROLL for (int i = 0; i < EACH; i++) peak = fmaxf(peak, logits[i]);
    peak = block_reduce(peak, Max(), NEG_INF);

    float total = 0.f, weighted = 0.f, tempered_peak = NEG_INF;
    float inverse = draw.temperature > 0.f ? 1.f / draw.temperature : 1.f;
    u64 winner = 0;
    UNROLL for (int i = 0; i < EACH; i++) {
        if (!exists(i)) continue;
        float below = logits[i] - peak, share = __expf(below);
        total += share, weighted += share * below;
        float offset = draw.offset_count ? offsets[i * THREADS + threadIdx.x] : 0.f;
        float tempered = gains[i] == NEG_INF ? NEG_INF : (logits[i] + offset) * inverse;
        if (draw.cuts()) args.tempered[row + i * THREADS] = tempered;
        tempered_peak = fmaxf(tempered_peak, tempered);
        winner = max(winner, candidate(tempered + gains[i], first + i * THREADS + threadIdx.x));
    }
    Segment segment = {block_reduce(winner, Max(), 0ull), peak, block_reduce(total, Sum(), 0.f), block_reduce(weighted, Sum(), 0.f),
                       draw.cuts() ? block_reduce(tempered_peak, Max(), NEG_INF) : 0.f};
    if (threadIdx.x == 0) args.segments[blockIdx.y * SEGMENTS + blockIdx.x] = segment;
}
