// First half of sampling: each block summarises one segment of one output's logits, and finds its
// winner. Grid: (SEGMENTS, outputs).

constexpr int THREADS = 256, EACH = SEGMENT_TOKENS / THREADS;

extern "C" __global__ void __launch_bounds__(THREADS) kernel(SampleArgs args, u64* stamp) {
    __shared__ float logit_bias[SEGMENT_TOKENS];
    launch_dependents();
    SamplingInfo sampling = args.sampling[blockIdx.y];
    u32 first = blockIdx.x * SEGMENT_TOKENS;
    if (sampling.bias_count) {
        UNROLL for (int i = 0; i < EACH; i++) logit_bias[i * THREADS + threadIdx.x] = 0.f;
        __syncthreads();
        u32 low = 0, high = sampling.bias_count;
        while (low < high) {
            u32 middle = (low + high) / 2;
            if (sampling.logit_bias[middle].token < first) low = middle + 1; else high = middle;
        }
        for (u32 at = low + threadIdx.x; at < sampling.bias_count && sampling.logit_bias[at].token < first + SEGMENT_TOKENS; at += THREADS)
            logit_bias[sampling.logit_bias[at].token - first] = sampling.logit_bias[at].value;
        __syncthreads();
    }
    // What each token's tempered logit gains: noise, or minus infinity if it is masked. This does
    // not depend on the logits, so it overlaps the head's product.
    float gains[EACH];
    UNROLL for (int i = 0; i < EACH; i++) {
        u32 token = first + i * THREADS + threadIdx.x;
        bool allowed = sampling.forced < 0 && token < VOCAB && (!sampling.mask || sampling.mask[token / 32] >> token % 32 & 1);
        gains[i] = !allowed ? NEG_INF : sampling.temperature > 0.f ? gumbel(sampling.noise, token) : 0.f;
    }
    await_inputs(stamp);

    u64 row = (u64)blockIdx.y * LOGIT_STRIDE + first + threadIdx.x;
    auto exists = [&](int i) { return first + i * THREADS + threadIdx.x < VOCAB; };
    float logits[EACH], peak = NEG_INF;
    UNROLL for (int i = 0; i < EACH; i++) logits[i] = exists(i) ? args.logits[row + i * THREADS] : NEG_INF;
    UNROLL for (int i = 0; i < EACH; i++) peak = fmaxf(peak, logits[i]);
    peak = block_reduce(peak, Max(), NEG_INF);

    float total = 0.f, weighted = 0.f, tempered_peak = NEG_INF;
    float inverse = sampling.temperature > 0.f ? 1.f / sampling.temperature : 1.f;
    u64 winner = 0;
    UNROLL for (int i = 0; i < EACH; i++) {
        if (!exists(i)) continue;
        float below = logits[i] - peak, share = __expf(below);
        total += share, weighted += share * below;
        float bias = sampling.bias_count ? logit_bias[i * THREADS + threadIdx.x] : 0.f;
        u32 token = first + i * THREADS + threadIdx.x;
        float logit = logits[i];
        if (sampling.seen && sampling.seen[token / 32] >> token % 32 & 1)
            logit = logit > 0.f ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
        float tempered = gains[i] == NEG_INF ? NEG_INF : (logit + bias) * inverse;
        if (sampling.has_filters()) args.tempered[row + i * THREADS] = tempered;
        tempered_peak = fmaxf(tempered_peak, tempered);
        winner = max(winner, candidate(tempered + gains[i], token));
    }
    Segment segment = {block_reduce(winner, Max(), 0ull), peak, block_reduce(total, Sum(), 0.f), block_reduce(weighted, Sum(), 0.f),
                       sampling.has_filters() ? block_reduce(tempered_peak, Max(), NEG_INF) : 0.f};
    if (threadIdx.x == 0) args.segments[blockIdx.y * SEGMENTS + blockIdx.x] = segment;
}
