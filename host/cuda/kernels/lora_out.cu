// Grid: (tokens / TOKENS, rows / 256).

extern "C" __global__ void __launch_bounds__(256) kernel(LoraArgs args, u64* stamp) {
    launch_dependents();
    u32 row = blockIdx.y * 256 + threadIdx.x;
    await_inputs(stamp);
    if (row >= args.rows) return;
    for_each_lora(args, [&](const Update& update, u32 users) {
        const float* ranks = args.ranks + (update.rank ? update.first_ranks[row] : 0);
        float sums[TOKENS] = {};
        _Pragma("unroll 8") for (u32 rank = 0; rank < update.rank; rank++) {
            float weight = update.b[(u64)rank * args.rows + row];
            UNROLL for (int i = 0; i < TOKENS; i++) sums[i] += ranks[own_token(args, i) * MAX_STACKED + rank] * weight;
        }
        UNROLL for (int i = 0; i < TOKENS; i++) if (users >> i & 1) args.addend[(u64)own_token(args, i) * args.rows + row] = sums[i];
    });
}
