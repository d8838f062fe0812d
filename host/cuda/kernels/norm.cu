// Adds the previous product's PARTS to the residual, runs a hook on it, and writes its RMSNorm as
// the next product's input. Grid: (tokens), or with `output_tokens` (outputs).
//
// With ROUTER_PAIRS it also does the router's product, which saves a launch in small steps. Then
// the grid is (tokens, groups of that many pairs of experts): each group repeats the norm, and the
// first writes it. With FORECASTS it has a gain of its own, and runs early for `experts.cu`'s prefetch.

#define HOOK_NONE 0
#define HOOK_STEER 1      // Captures and steers.
#define HOOK_WORKSPACE 2  // Also feeds the probe, and reports.
#define HOOK_ADAPTER 3    // Also adds the delta.

struct NormArgs {
    const float* residual;  // [tokens][HIDDEN]
    float* new_residual;    // Must lie elsewhere if there are several groups.
    const float* parts;     // [tokens][PARTS][HIDDEN]
    const float* gain;
    f16* normed;
    const TokenInfo* tokens;
    const u32* output_tokens;  // For the final norm: the token behind each output.
    float* captured;     // [outputs][HIDDEN]
    u32 hook;
    float max_write_ratio;
    float scale;  // With SCALES, multiplies the sum.
    u32 unused;
    const WorkInfo* work;
    f16* probe_inputs;  // [outputs][padded HIDDEN]
    Norms* norms;
    const float* gates;                // [outputs][HOOKS][RANK]
    const uint2 *delta_in, *delta_out;  // [RANK][HIDDEN] in F16.
    const float* delta_scales;          // [RANK]: what both were divided by.
    const u8* router;                   // Packed as F16.
    const float4* router_rows;
    float* router_logits;
    const float* router_gain;  // With FORECASTS.
    u32* clamps;
};

DEVICE uint2 pack_quad(float4 x, float4 gain, float scale) {
    return {pack_f16(x.x * scale * gain.x, x.y * scale * gain.y), pack_f16(x.z * scale * gain.z, x.w * scale * gain.w)};
}

// write += delta_out^T (gates * (delta_in x)).
DEVICE void add_delta(float4 (&write)[EACH], const float4 (&x)[EACH], const NormArgs& args, int output, float strength) {
    __shared__ float of_warps[RANK][THREADS / 32];
    float sums[RANK] = {}, gates[RANK];
    uint2 out[RANK][EACH];
    UNROLL for (int rank = 0; rank < RANK; rank++) {
        gates[rank] = args.gates[(output * HOOKS + args.hook) * RANK + rank] * args.delta_scales[rank] * strength;
        FOR_OWN_QUADS {
            sums[rank] += dot(unpack_quad(__ldg(args.delta_in + rank * QUADS + at)), x[i]);
            out[rank][i] = __ldg(args.delta_out + rank * QUADS + at);
        }
    }
    UNROLL for (int rank = 0; rank < RANK; rank++) {
        float sum = warp_reduce(sums[rank], Sum());
        if (threadIdx.x % 32 == 0) of_warps[rank][threadIdx.x / 32] = sum;
    }
    __syncthreads();
    UNROLL for (int rank = 0; rank < RANK; rank++) {
        float sum = 0.f;
        UNROLL for (int warp = 0; warp < THREADS / 32; warp++) sum += of_warps[rank][warp];
        FOR_OWN_QUADS write[i] = add_scaled(write[i], unpack_quad(out[rank][i]), sum * gates[rank]);
    }
}

#if ROUTER_PAIRS
// A block's rows of the router. Each thread holds the inputs of its own quads.
struct Router {
    uint2 weights[ROUTER_PAIRS][EACH][2];  // For each two inputs: the pair's first row, then its second.
    float4 rows;

    static DEVICE u32 pair(int index) { return blockIdx.y * ROUTER_PAIRS + index; }

    DEVICE void fetch(const NormArgs& args) {
        constexpr int TILE_PIECES = padded(HIDDEN) * 4;  // Of 8 bytes.
        UNROLL for (int index = 0; index < ROUTER_PAIRS; index++) {
            const uint2* own = (const uint2*)args.router + pair(index) / 8 * TILE_PIECES + pair(index) % 8 * 8;
            FOR_OWN_QUADS UNROLL for (int half = 0; half < 2; half++)
                weights[index][i][half] = own[at / 4 * 64 + (at % 2 * 2 + half) * 2 + at % 4 / 2];
        }
        rows = args.router_rows[pair(threadIdx.x / 32 % ROUTER_PAIRS)];
    }

    DEVICE void multiply(const NormArgs& args, const uint2 (&normed)[EACH]) const {
        __shared__ float2 of_warps[ROUTER_PAIRS][32];
        int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
        auto warp_sum = [](float2 sum) { return make_float2(warp_reduce(sum.x, Sum()), warp_reduce(sum.y, Sum())); };
        UNROLL for (int index = 0; index < ROUTER_PAIRS; index++) {
            float2 sum = {};
            FOR_OWN_QUADS {
                const uint2* own = weights[index][i];
                sum.x += dot(unpack_quad({own[0].x, own[1].x}), unpack_quad(normed[i]));
                sum.y += dot(unpack_quad({own[0].y, own[1].y}), unpack_quad(normed[i]));
            }
            sum = warp_sum(sum);
            if (lane == 0) of_warps[index][warp] = sum;
        }
        __syncthreads();
        if (warp >= ROUTER_PAIRS) return;
        float2 sum = warp_sum(lane < THREADS / 32 ? of_warps[warp][lane] : float2{});
        if (lane == 0) ((float2*)(args.router_logits + blockIdx.x * ROUTER_STRIDE))[pair(warp)] = {sum.x * rows.x + rows.z, sum.y * rows.y + rows.w};
    }
};
#else
struct Router {
    DEVICE void fetch(const NormArgs&) {}
    DEVICE void multiply(const NormArgs&, const uint2 (&)[EACH]) const {}
};
#endif

extern "C" __global__ void __launch_bounds__(THREADS) kernel(NormArgs args, u64* stamp) {
    launch_dependents();
    u32 token = args.output_tokens ? args.output_tokens[blockIdx.x] : blockIdx.x;
    float4 gain[EACH], router_gain[EACH], write[EACH] = {}, x[EACH] = {};
    FOR_OWN_QUADS gain[i] = ((const float4*)args.gain)[at];
    if (FORECASTS) FOR_OWN_QUADS router_gain[i] = ((const float4*)args.router_gain)[at];
    Router router;
    router.fetch(args);
    bool writes = blockIdx.y == 0;
    int output = -1;
    float write_norm = 0.f, strength = 0.f;
    if (HOOK != HOOK_NONE) {
        TokenInfo info = args.tokens[token];
        output = info.output;
        if (info.steering) {
            const float* own = info.steering + args.hook * (HIDDEN + 4);
            write_norm = own[HIDDEN];
            FOR_OWN_QUADS write[i] = ((const float4*)own)[at];
        }
    }
    if (HOOK == HOOK_ADAPTER && output >= 0) {
        strength = args.work[output].delta_strength[args.hook];
        if (strength != 0.f)
            for (int at = threadIdx.x * 16; at < RANK * QUADS; at += THREADS * 16) prefetch(args.delta_in + at), prefetch(args.delta_out + at);
    }
    await_inputs(stamp);

    FOR_OWN_QUADS {
        x[i] = ((const float4*)args.residual)[token * QUADS + at];
        UNROLL for (int part = 0; part < PARTS; part++)
            x[i] = add_scaled(x[i], ((const float4*)args.parts)[(u64)(token * PARTS + part) * QUADS + at], 1.f);
        if (SCALES) x[i] = add_scaled({}, x[i], args.scale);
    }
    if (HOOK == HOOK_ADAPTER && strength != 0.f) {
        add_delta(write, x, args, output, strength);
        write_norm = sqrtf(sum_of_squares(write));
    }
    float squares = sum_of_squares(x), limit = args.max_write_ratio * sqrtf(squares);
    if (writes && output >= 0) {
        FOR_OWN_QUADS ((float4*)args.captured)[output * QUADS + at] = x[i];
        if (HOOK >= HOOK_WORKSPACE) {
            float inverse = rsqrtf(squares / HIDDEN + WORKSPACE_EPS);
            FOR_OWN_QUADS ((uint2*)(args.probe_inputs + output * padded(HIDDEN)))[at] = pack_quad(x[i], {1.f, 1.f, 1.f, 1.f}, inverse);
            if (threadIdx.x == 0) {
                args.norms[output].write[args.hook] = fminf(write_norm, limit);
                args.norms[output].share[args.hook] = write_norm > limit ? limit / write_norm : 1.f;
            }
        }
    }
    if (write_norm > 0.f) {
        float scale = fminf(1.f, limit / write_norm);
        FOR_OWN_QUADS x[i] = add_scaled(x[i], write[i], scale);
        squares = sum_of_squares(x);
    }

    float inverse = rsqrtf(squares / HIDDEN + NORM_EPS);
    uint2 normed[EACH], routed[EACH];
    FOR_OWN_QUADS {
        normed[i] = pack_quad(x[i], gain[i], inverse);
        routed[i] = FORECASTS ? pack_quad(x[i], router_gain[i], inverse) : normed[i];
        if (writes) ((uint2*)(args.normed + blockIdx.x * padded(HIDDEN)))[at] = normed[i];
        if (writes && !args.output_tokens) ((float4*)args.new_residual)[token * QUADS + at] = x[i];
    }
    router.multiply(args, routed);
    if (writes) FOR_OWN_QUADS checked(args.clamps, normed[i].x, token), checked(args.clamps, normed[i].y, token);
}
