// Looks up each token's row of WIDTH if there are weights, and works out its rotations if there are
// frequencies. Grid: (tokens).

struct EmbedArgs {
    const u8* weights;
    const float4* rows;
    const TokenInfo* tokens;
    const float* frequencies;
    float2* rotations;
    float* output;  // [tokens][WIDTH]
    u32 rotary_pairs;
    float rope_scale, scale;
};

extern "C" __global__ void __launch_bounds__(256) kernel(EmbedArgs args, u64* stamp) {
    constexpr int CHUNKS = ceil_div(WIDTH, CHUNK);
    launch_dependents();
    await_inputs(stamp);
    TokenInfo info = args.tokens[blockIdx.x];
    float4 scales = args.weights ? args.rows[info.token / 2] : float4{};
    bool odd = info.token % 2;
    float scale = (odd ? scales.y : scales.x) * args.scale;

    // Four of a tile's 32 lanes hold this row; each thread stands in for one of them in one chunk.
    for (int piece = threadIdx.x; args.weights && piece < CHUNKS * 4; piece += blockDim.x) {
        int chunk = piece / 4, quarter = piece % 4;
        Packed packed;
        load_chunk<FromGlobal>(packed, args.weights + ((u64)(info.token / 16) * CHUNKS + chunk) * CHUNK_BYTES, info.token % 16 / 2 * 4 + quarter);
        UNROLL for (int step = 0; step < 4; step++) {
            u32 a[4];
            decode(a, packed, step);
            UNROLL for (int half = 0; half < 2; half++) {
                int at = chunk * CHUNK + step * 16 + half * 8 + quarter * 2;
                float2 values = unpack_f16(odd ? a[2 * half + 1] : a[2 * half]);
                if (at < WIDTH) *(float2*)(args.output + blockIdx.x * WIDTH + at) = make_float2(values.x * scale, values.y * scale);
            }
        }
    }
    for (int pair = blockDim.x - 1 - threadIdx.x; args.frequencies && pair < HEAD_DIM / 2; pair += blockDim.x) {
        float sin, cos;
        sincosf((float)info.position * args.frequencies[pair], &sin, &cos);
        float gain = pair < args.rotary_pairs ? args.rope_scale : 1.f;
        args.rotations[blockIdx.x * (HEAD_DIM / 2) + pair] = make_float2(cos * gain, sin * gain);
    }
}
