// Grid: (tokens, blocks that take the ranks in turn).

extern "C" __global__ void __launch_bounds__(256) kernel(LoraArgs args, u64* stamp) {
    launch_dependents();
    Update update = own_update(args);
    await_inputs(stamp);
    const f16* input = args.input + (u64)blockIdx.x * args.inputs;
    for (u32 rank = blockIdx.y; rank < update.stacked; rank += gridDim.y) {
        float sum = 0.f;
        _Pragma("unroll 8") for (u32 at = threadIdx.x; at < args.inputs; at += 256) sum += update.a[rank * args.inputs + at] * unpack_f16(input[at]).x;
        sum = block_reduce(sum, Sum(), 0.f);
        if (threadIdx.x == 0) args.ranks[blockIdx.x * MAX_STACKED + rank] = sum;
    }
}
