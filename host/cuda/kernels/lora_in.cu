// Grid: (tokens / TOKENS, blocks that take the ranks in turn).

extern "C" __global__ void __launch_bounds__(256) kernel(LoraArgs args, u64* stamp) {
    launch_dependents();
    await_inputs(stamp);
    for_each_lora(args, [&](const Update& update, u32 users) {
        for (u32 rank = blockIdx.y; rank < update.stacked; rank += gridDim.y) {
            float sums[TOKENS] = {};
            _Pragma("unroll 4") for (u32 at = 2 * threadIdx.x; at < args.inputs; at += 512) {
                float2 weights = *(const float2*)(update.a + rank * args.inputs + at);
                UNROLL for (int i = 0; i < TOKENS; i++) {
                    float2 input = unpack_f16(*(const u32*)(args.input + (u64)own_token(args, i) * args.inputs + at));
                    sums[i] += weights.x * input.x + weights.y * input.y;
                }
            }
            UNROLL for (int i = 0; i < TOKENS; i++) {
                float sum = block_reduce(sums[i], Sum(), 0.f);
                if (threadIdx.x == 0 && users >> i & 1) args.ranks[own_token(args, i) * MAX_STACKED + rank] = sum;
            }
        }
    });
}
