// An SAE's encoder on a few rows. Each warp takes one feature. Grid: (features / warps).

struct EncodeArgs {
    const uint2* weights;  // [features][HIDDEN] in F16.
    const float2* rows;    // [features]: what the weights were divided by, and the bias.
    const float4* inputs;  // [count][HIDDEN]
    float* outputs;        // [count][features]
    u32 features, count;
};

extern "C" __global__ void __launch_bounds__(THREADS) kernel(EncodeArgs args, u64*) {
    u32 feature = blockIdx.x * (THREADS / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (feature >= args.features) return;
    float sums[MAX_ROWS] = {};
    _Pragma("unroll 4") for (int at = lane; at < QUADS; at += 32) {
        float4 weights = unpack_quad(args.weights[(u64)feature * QUADS + at]);
        UNROLL for (int row = 0; row < MAX_ROWS; row++)
            if (row < args.count) sums[row] += dot(weights, args.inputs[row * QUADS + at]);
    }
    float2 own = args.rows[feature];
    UNROLL for (int row = 0; row < MAX_ROWS; row++) {
        float sum = warp_reduce(sums[row], Sum());
        if (lane == 0 && row < args.count) args.outputs[(u64)row * args.features + feature] = sum * own.x + own.y;
    }
}
