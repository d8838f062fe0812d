// Caches each token's key and value factors, applying RoPE to the keys' dims. Grid: (tokens).

extern "C" __global__ void __launch_bounds__(256) kernel(TpaArgs args, u64* stamp) {
    launch_dependents();
    int pool_entry = args.tokens[blockIdx.x].entry[args.pool];
    await_inputs(stamp);
    if (pool_entry < 0) return;
    FactorPage& page = args.cache[pool_entry / PAGE_TOKENS];
    int entry = pool_entry % PAGE_TOKENS;
    const float* mixed = args.mixed + (u64)blockIdx.x * MIXED_STRIDE;

    for (int at = threadIdx.x; at < KEY_RANK * HEAD_DIM / 2; at += blockDim.x) {
        int rank = at / (HEAD_DIM / 2), pair = at % (HEAD_DIM / 2);
        const float* dims = mixed + KEY_DIMS_AT + rank * HEAD_DIM;
        float2 rotation = args.rotations[blockIdx.x * (HEAD_DIM / 2) + pair];
        ((u32*)&page.key_dims[at / 4][entry])[at % 4] = checked(args.clamps, rotate(dims[pair], dims[HEAD_DIM / 2 + pair], rotation), blockIdx.x);
    }
    for (int at = threadIdx.x; at < VALUE_RANK * HEAD_DIM / 2; at += blockDim.x) {
        const float* pair = mixed + VALUE_DIMS_AT + 2 * at;
        page.value_dims[entry][at / (HEAD_DIM / 2)][at % (HEAD_DIM / 2)] = checked(args.clamps, pack_finite(pair[0], pair[1]), blockIdx.x);
    }
    for (int at = threadIdx.x; at < HEADS * KEY_RANK; at += blockDim.x) page.key_heads[at][entry] = checked(args.clamps, pack_finite(mixed[KEY_HEADS_AT + at], 0.f), blockIdx.x);
    for (int at = threadIdx.x; at < HEADS * VALUE_RANK; at += blockDim.x) page.value_heads[at][entry] = checked(args.clamps, pack_finite(mixed[VALUE_HEADS_AT + at], 0.f), blockIdx.x);
}
