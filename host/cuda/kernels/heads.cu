// Does the work of EPILOGUE_QKV for a model whose heads need more than a rotation: a norm over each
// head, or queries that grow with position. A warp takes a head.
// Grid: (tokens, heads of all three kinds / WARPS).

constexpr int HALF = HEAD_DIM / 2;

struct HeadsArgs {
    const TokenInfo* tokens;
    const float2* projected;  // For each token, [heads][HALF] in a row of MIXED_STRIDE.
    const float2* gains;      // [2][HALF], for queries and for keys. Null if heads have no norm.
    const float2* rotations;
    u32* queries;
    f16* cache;
    u32* clamps;
    u32 pool;
    u32 heads;  // Of queries, keys and values. A layer that shares KV has only the first.
    float growth;
    u32 growth_period;  // 0 if queries do not grow.
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) kernel(HeadsArgs args, u64* stamp) {
    launch_dependents();
    u32 token = blockIdx.x, head = blockIdx.y * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
    int entry = args.tokens[token].entry[args.pool];
    u32 position = args.tokens[token].position;
    await_inputs(stamp);
    if (head >= args.heads) return;
    const float2* pairs = args.projected + (u64)token * (MIXED_STRIDE / 2) + head * HALF;
    bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS, is_normed = args.gains && !is_value;

    float scale = 1.f;
    if (is_normed || (is_value && VALUE_NORM)) {
        float squares = 0.f;
        for (u32 pair = lane; pair < HALF; pair += 32) squares += pairs[pair].x * pairs[pair].x + pairs[pair].y * pairs[pair].y;
        scale = rsqrtf(warp_reduce(squares, Sum()) / HEAD_DIM + NORM_EPS);
    }
    if (is_query && args.growth_period) scale *= 1.f + args.growth * logf(1.f + (float)(position / args.growth_period));

    for (u32 pair = lane; pair < HALF; pair += 32) {
        float2 gain = is_normed ? args.gains[(is_query ? 0 : HALF) + pair] : make_float2(1.f, 1.f);
        float a = pairs[pair].x * scale * gain.x, b = pairs[pair].y * scale * gain.y;
        u32 bits = checked(args.clamps, is_value ? pack_finite(a, b) : rotate(a, b, args.rotations[token * HALF + pair]), token);
        if (is_query)
            args.queries[(token * HEADS + head) * HALF + pair] = bits;
        else if (entry >= 0)
            store_kv_pair(args.cache, entry, head - HEADS, 2 * pair, bits);
    }
}
