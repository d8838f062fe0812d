// A GEMV for a large matrix with no routing. A block stays for the whole product, so it copies the
// columns once and its loads never drain. Grid: (blocks), which take the tiles in turn.
//
// Each of WARPS warps multiplies one segment of every tile. It keeps DEPTH chunks on their way to a
// ring of its own in shared memory, and fills that while the kernel before still runs.

constexpr int THREADS = 32 * WARPS;
constexpr int COLUMN_BYTES = CHUNKS * CHUNK * 2 + 16;  // The padding spreads columns over the banks.
constexpr int COLUMN_LANES = ceil_div(COLUMNS, 2);     // Of each four, those whose sums are used.

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) kernel(MatmulArgs args, u64* stamp) {
    extern __shared__ uint4 memory[];  // [COLUMNS][COLUMN_BYTES], then [WARPS][DEPTH][CHUNK_BYTES]
    __shared__ float4 partials[2][WARPS][8 * COLUMN_LANES];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    int first = segment_start(warp, WARPS, CHUNKS), length = segment_start(warp + 1, WARPS, CHUNKS) - first;
    Work work = begin_work(args, 0, COLUMNS, stamp);
    u32 count = COLUMNS == 1 ? 1 : work.item.count;

    const u8* ring = (const u8*)memory + COLUMNS * COLUMN_BYTES + warp * DEPTH * CHUNK_BYTES;
    const u8* next = tile_weights(args, 0, blockIdx.x) + first * CHUNK_BYTES + lane * 16;
    int next_tile = blockIdx.x, next_left = length;
    auto fetch = [&](int stage) {
        if (next_tile < TILES) copy_chunk(shared_address(ring) + stage * CHUNK_BYTES + lane * 16, next, lane);
        commit_copies();
        next += CHUNK_BYTES;
        if (--next_left == 0) next += (gridDim.x * CHUNKS - length) * CHUNK_BYTES, next_tile += gridDim.x, next_left = length;
    };
    for (int stage = 0; stage < DEPTH; stage++) fetch(stage);
    if (UPCOMING == 1) prefetch_upcoming(args);

    await_input(stamp);
    for (int piece = threadIdx.x; piece < CHUNKS * 8; piece += THREADS)
        UNROLL for (int column = 0; column < COLUMNS; column++)
            if (column < count) copy_async(shared_address(memory) + column * COLUMN_BYTES + piece * 16, column_input(args, column) + piece * 8);
    commit_copies();
    await_copies<0>();
    __syncthreads();
    if (UPCOMING == 2) prefetch_upcoming(args);

    u32 columns = shared_address(memory) + min(lane % 8, count - 1) * COLUMN_BYTES + lane / 8 * 16 + first * CHUNK * 2;
    constexpr int OWN_COLUMNS = COLUMNS > 1 ? 2 : 1;
    int stage = 0;
    for (int tile = blockIdx.x, turn = 0; tile < TILES; tile += gridDim.x, turn++) {
        // The warps take turns to finish a tile, so that none falls behind.
        u32 pair = tile * 8 + lane / 4;
        bool is_used = lane % 4 < COLUMN_LANES, finishes = warp == turn % WARPS && is_used && pair < PAIRS;
        float4 rows = {};
        Target targets[OWN_COLUMNS] = {};
        if (finishes) {
            rows = __ldg(args.rows + pair);
            UNROLL for (int i = 0; i < OWN_COLUMNS; i++) targets[i] = find_target(args, work, min(lane % 4 * 2 + i, count - 1), pair);
        }
        float sums[2][4] = {};
        _Pragma("unroll 1") for (int chunk = 0; chunk < length; chunk++) {
            await_copies<DEPTH - 1>();
            __syncwarp();
            Packed packed;
            load_chunk<FromShared>(packed, ring + stage * CHUNK_BYTES, lane);
            __syncwarp();
            fetch(stage);
            stage = stage + 1 == DEPTH ? 0 : stage + 1;
            multiply_chunk<false>(sums, packed, columns + chunk * CHUNK * 2);
        }
        int cell = lane / 4 * COLUMN_LANES + lane % 4;
        if (is_used) partials[turn % 2][warp][cell] = join_chains(sums);
        __syncthreads();
        if (!finishes) continue;
        float4 sum = add_partials<WARPS>(partials[turn % 2][0] + cell, 8 * COLUMN_LANES);
        UNROLL for (int i = 0; i < OWN_COLUMNS; i++)
            if (lane % 4 * 2 + i < count) finish_pair(args, targets[i], pair, rows, i ? sum.y : sum.x, i ? sum.w : sum.z, 0);
    }
}
