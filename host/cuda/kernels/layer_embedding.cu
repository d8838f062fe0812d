// Per-layer embeddings, of WIDTH each. With JOINS, adds a token's rows of the table to its projection,
// for every layer: the grid is (tokens, LAYERS). Otherwise gates one layer's, and the grid is (tokens).
//
// Both products take the residual itself, which F16 may not hold. So they were given its RMSNorm, and
// that is undone here.

struct LayerEmbeddingArgs {
    const float4* residual;
    const float* product;  // [tokens][MIXED_STRIDE]
    float* embeddings;     // [tokens][LAYERS][WIDTH]
    const float* gain;
    f16* output;  // [tokens][padded WIDTH]
    u32* clamps;
    u64 layer;
};

extern "C" __global__ void __launch_bounds__(THREADS) kernel(LayerEmbeddingArgs args, u64* stamp) {
    launch_dependents();
    await_inputs(stamp);
    u32 token = blockIdx.x;
    float4 x[EACH] = {};
    FOR_OWN_QUADS x[i] = args.residual[token * QUADS + at];
    float size = sqrtf(sum_of_squares(x) / HIDDEN + NORM_EPS);
    const float* product = args.product + (u64)token * MIXED_STRIDE + blockIdx.y * WIDTH;
    float* own = args.embeddings + ((u64)token * LAYERS + args.layer + blockIdx.y) * WIDTH;
    if (!JOINS) {
        for (int at = threadIdx.x; at < WIDTH; at += THREADS) args.output[token * padded(WIDTH) + at] = checked(args.clamps, gated(product[at] * size, own[at]), token);
        return;
    }
    float scale = size * rsqrtf(HIDDEN), squares = 0.f;
    for (int at = threadIdx.x; at < WIDTH; at += THREADS) squares += product[at] * product[at];
    scale *= rsqrtf(block_reduce(squares, Sum(), 0.f) * scale * scale / WIDTH + NORM_EPS);
    for (int at = threadIdx.x; at < WIDTH; at += THREADS) own[at] = (own[at] + product[at] * scale * args.gain[at]) * sqrtf(0.5f);
}
