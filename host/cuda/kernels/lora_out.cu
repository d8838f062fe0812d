// Grid: (tokens, rows / 256).

extern "C" __global__ void __launch_bounds__(256) kernel(LoraArgs args, u64* stamp) {
    launch_dependents();
    Update update = own_update(args);
    u32 row = blockIdx.y * 256 + threadIdx.x;
    await_inputs(stamp);
    if (row >= args.rows) return;
    const float* ranks = args.ranks + blockIdx.x * MAX_STACKED + (update.rank ? update.first_ranks[row] : 0);
    float sum = 0.f;
    _Pragma("unroll 8") for (u32 rank = 0; rank < update.rank; rank++) sum += ranks[rank] * update.b[rank * args.rows + row];
    args.addend[blockIdx.x * args.rows + row] = sum;
}
