// What the sampling kernels share. `ws_core::SamplingMetadata` defines the rules.

struct LogitBias {
    u32 token;
    float value;
};

struct SamplingInfo {
    const LogitBias* logit_bias;
    const u32 *mask, *seen;
    u64 noise;
    u32 bias_count;
    int forced;  // -1 to sample.
    float temperature, top_p, min_p;
    u32 top_k;
    float repetition_penalty;

    DEVICE bool has_filters() const { return forced < 0 && temperature > 0.f && (top_k || top_p < 1.f || min_p > 0.f); }
};

// The summary of one segment of the vocabulary.
struct Segment {
    u64 winner;
    float peak;      // Of the model's own logits.
    float total;     // Sum of exp(logit - peak).
    float weighted;  // Sum of exp(logit - peak) * (logit - peak).
    float tempered_peak;
};

struct Sampled {
    u32 token;
    float logprob, entropy, log_total;
};

struct SampleArgs {
    const SamplingInfo* sampling;
    const float* logits;  // [outputs][LOGIT_STRIDE]
    float* tempered;      // The same shape; written only if top-k, top-p or min-p is set.
    Segment* segments;
    Sampled* sampled;  // In host memory.
};

constexpr int SEGMENTS = ceil_div(VOCAB, SEGMENT_TOKENS);

DEVICE u32 mix(u32 bits) {
    bits = (bits ^ bits >> 16) * 0x7feb352du;
    bits = (bits ^ bits >> 15) * 0x846ca68bu;
    return bits ^ bits >> 16;
}

DEVICE float fast_log(float x) {
    float y;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y * (1.f / LOG2_E);
}

DEVICE float gumbel(u64 noise, u32 token) {
    u32 bits = mix(mix(token + (u32)noise) ^ (u32)(noise >> 32));
    float uniform = fminf(((float)bits + 0.5f) * 0x1p-32f, 0.99999994f);
    // -log(1 - uniform). Winners have small uniforms, and there the series keeps their precision.
    float series = 0.f;
    UNROLL for (int power = 7; power; power--) series = fmaf(series, uniform, 1.f / power);
    return -fast_log(uniform < 0.125f ? series * uniform : -fast_log(1.f - uniform));
}

// Orders candidates by score, then by lowest id. 0 is below every candidate.
DEVICE u64 candidate(float score, u32 token) { return (u64)ordered_bits(score) << 32 | ~token; }
DEVICE u32 candidate_token(u64 key) { return min(~(u32)key, VOCAB - 1); }
