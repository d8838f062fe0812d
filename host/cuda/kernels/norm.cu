// Adds the previous product's PARTS to the residual, runs a hook on it, and writes its RMSNorm as
// the next product's input. Grid: (tokens), or with `sources` (outputs).

struct NormArgs {
    float* residual;     // [tokens][HIDDEN]
    const float* parts;  // [tokens][PARTS][HIDDEN]
    const float* gain;
    f16* normed;
    const TokenInfo* tokens;
    const u32* sources;  // For the final norm: the token behind each output.
    float* captured;     // In a hooked layer: [outputs][HIDDEN].
    u32 hook;
    float max_write_ratio;
};

constexpr int QUADS = HIDDEN / 4, EACH = ceil_div(QUADS, THREADS);

DEVICE float4 add_scaled(float4 a, float4 b, float scale) {
    return {a.x + b.x * scale, a.y + b.y * scale, a.z + b.z * scale, a.w + b.w * scale};
}

DEVICE float sum_of_squares(const float4 (&x)[EACH]) {
    float sum = 0.f;
    UNROLL for (int i = 0; i < EACH; i++) sum += x[i].x * x[i].x + x[i].y * x[i].y + x[i].z * x[i].z + x[i].w * x[i].w;
    return block_reduce(sum, Sum(), 0.f);
}

#define FOR_OWN_QUADS UNROLL for (int i = 0, at = threadIdx.x; i < EACH; i++, at += THREADS) if (at < QUADS)

extern "C" __global__ void __launch_bounds__(THREADS) kernel(NormArgs args, u64* stamp) {
    release_successor();
    u32 token = args.sources ? args.sources[blockIdx.x] : blockIdx.x;
    float4 gain[EACH], direction[EACH], x[EACH] = {};
    FOR_OWN_QUADS gain[i] = ((const float4*)args.gain)[at];
    int output = -1;
    float direction_norm = 0.f;
    if (args.captured) {
        TokenInfo info = args.tokens[token];
        output = info.output;
        if (info.steering) {
            const float* own = info.steering + args.hook * (HIDDEN + 4);
            direction_norm = own[HIDDEN];
            FOR_OWN_QUADS direction[i] = ((const float4*)own)[at];
        }
    }
    await_inputs(stamp);

    float4* residual = (float4*)args.residual + token * QUADS;
    FOR_OWN_QUADS {
        x[i] = residual[at];
        UNROLL for (int part = 0; part < PARTS; part++)
            x[i] = add_scaled(x[i], ((const float4*)args.parts)[(u64)(token * PARTS + part) * QUADS + at], 1.f);
    }
    if (output >= 0) FOR_OWN_QUADS ((float4*)args.captured)[output * QUADS + at] = x[i];
    float squares = sum_of_squares(x);
    if (direction_norm > 0.f) {
        float scale = fminf(1.f, args.max_write_ratio * sqrtf(squares) / direction_norm);
        FOR_OWN_QUADS x[i] = add_scaled(x[i], direction[i], scale);
        squares = sum_of_squares(x);
    }

    float inverse = rsqrtf(squares / HIDDEN + NORM_EPS);
    uint2* normed = (uint2*)(args.normed + blockIdx.x * padded(HIDDEN));
    FOR_OWN_QUADS {
        normed[at] = {pack_f16(x[i].x * inverse * gain[i].x, x[i].y * inverse * gain[i].y),
                      pack_f16(x[i].z * inverse * gain[i].z, x[i].w * inverse * gain[i].w)};
        if (!args.sources) residual[at] = x[i];
    }
}
