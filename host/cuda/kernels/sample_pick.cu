// Second half of sampling: joins the segments, applies top-k, top-p and min-p, and reports.
// Grid: (outputs).
//
// The filters need no sort. If the Gumbel-max winner fails one, so does every token that is no
// likelier, so sampling repeats among the likelier tokens until a winner passes.

extern "C" __global__ void __launch_bounds__(1024) kernel(SampleArgs args, u64* stamp) {
    SamplingInfo sampling = args.sampling[blockIdx.x];
    await_inputs(stamp);
    if (threadIdx.x >= 32 && !sampling.has_filters()) return;

    // Each warp joins the segments for itself.
    const Segment* segments = args.segments + blockIdx.x * SEGMENTS;
    float peak = NEG_INF, tempered_peak = NEG_INF, total = 0.f, weighted = 0.f;
    u64 winner = 0;
    for (int i = threadIdx.x % 32; i < SEGMENTS; i += 32) {
        peak = fmaxf(peak, segments[i].peak);
        tempered_peak = fmaxf(tempered_peak, segments[i].tempered_peak);
        winner = max(winner, segments[i].winner);
    }
    peak = warp_reduce(peak, Max()), tempered_peak = warp_reduce(tempered_peak, Max());
    for (int i = threadIdx.x % 32; i < SEGMENTS; i += 32) {
        float below = segments[i].peak - peak, share = __expf(below);
        total += segments[i].total * share;
        weighted += (segments[i].weighted + segments[i].total * below) * share;
    }
    total = warp_reduce(total, Sum()), weighted = warp_reduce(weighted, Sum());
    u32 token = sampling.forced >= 0 ? sampling.forced : candidate_token(warp_reduce(winner, Max()));

    const float* tempered = args.tempered + (u64)blockIdx.x * LOGIT_STRIDE;
    while (sampling.has_filters()) {
        float own = tempered[token], mass = 0.f, mass_above = 0.f;
        u32 above = 0;
        _Pragma("unroll 16") for (u32 other = threadIdx.x; other < VOCAB; other += 1024) {
            float value = tempered[other], share = __expf(value - tempered_peak);
            mass += share;
            if (value > own) mass_above += share, above++;
        }
        mass = block_reduce(mass, Sum(), 0.f), mass_above = block_reduce(mass_above, Sum(), 0.f);
        above = block_reduce(above, Sum(), 0u);
        bool survives = (!sampling.top_k || above < sampling.top_k) && (sampling.top_p >= 1.f || mass_above < sampling.top_p * mass) &&
                        __expf(own - tempered_peak) >= sampling.min_p;
        if (survives || above == 0) break;
        winner = 0;
        _Pragma("unroll 8") for (u32 other = threadIdx.x; other < VOCAB; other += 1024)
            if (tempered[other] > own) winner = max(winner, candidate(tempered[other] + gumbel(sampling.noise, other), other));
        token = candidate_token(block_reduce(winner, Max(), 0ull));
    }

    if (threadIdx.x) return;
    float log_total = logf(total), logit = args.logits[(u64)blockIdx.x * LOGIT_STRIDE + token];
    *(float4*)(args.sampled + blockIdx.x) = {__uint_as_float(token), logit - peak - log_total, log_total - weighted / total, peak + log_total};
}
