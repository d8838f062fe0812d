// GEMV: a product with at most 8 columns a block, which is bound by reading the weights.
//
// Weights go straight from memory to registers, DEPTH chunks ahead. A block is ROW_WARPS tiles,
// each shared by INPUT_WARPS warps that divide its chunks. With EARLY, the first chunks are
// fetched while the kernel before still runs; with OWN_PREFETCH, the rest are prefetched into L2.
// Grid: (row blocks, items, SPLITS), where SPLITS divides CHUNKS.

constexpr int SPLIT_CHUNKS = CHUNKS / SPLITS;
constexpr int THREADS = 32 * ROW_WARPS * INPUT_WARPS;
using Own = Share<SPLIT_CHUNKS, INPUT_WARPS>;
constexpr int COLUMN_BYTES = SPLIT_CHUNKS * CHUNK * 2 + 16;  // The padding spreads columns over the banks.
// With one column, registers are better spent on weights.
constexpr bool RAW_BYTES = CODEC == CODEC_Q8 && COLUMNS > 1 && !DETERMINISTIC;

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) kernel(MatmulArgs args, u64* stamp) {
    extern __shared__ uint4 columns[];  // [COLUMNS][COLUMN_BYTES]
    __shared__ float4 partial[INPUT_WARPS > 1 ? THREADS : 1];
    int lane = threadIdx.x % 32, share = threadIdx.x / 32 % INPUT_WARPS;
    u32 wanted_tile = blockIdx.x * ROW_WARPS + threadIdx.x / 32 / INPUT_WARPS;
    u32 tile = min(wanted_tile, TILES - 1), pair = tile * 8 + lane / 4;

    Work work = begin_work(args, blockIdx.y, COLUMNS, stamp);
    u32 count = COLUMNS == 1 && ROUTING != ROUTING_LISTED ? 1 : work.item.count;
    if (count == 0) return;
    u32 split = SPLITS > 1 ? blockIdx.z : 0;
    const u8* weights = tile_weights(args, work.item.expert, tile) + (split * SPLIT_CHUNKS + Own::first(share)) * CHUNK_BYTES;
    auto exists = [&](int round) { return Own::has(share, round); };
    Packed ahead[DEPTH];
    UNROLL for (int round = 0; round < DEPTH; round++) {
        const u8* chunk = weights + round * Own::STRIDE * CHUNK_BYTES;
        if (exists(round)) EARLY ? load_chunk<FromGlobalEarly>(ahead[round], chunk, lane) : load_chunk<FromGlobal>(ahead[round], chunk, lane);
    }
    int fetched = DEPTH * Own::STRIDE, left = (DETERMINISTIC ? Own::first(share + 1) - Own::first(share) : share ? 0 : SPLIT_CHUNKS) - fetched;
    if (OWN_PREFETCH && left > 0 && lane == 0) prefetch_range(weights + fetched * CHUNK_BYTES, left * CHUNK_BYTES);
    const float4* own_rows = args.rows + work.item.expert * TILES * 8 + pair;
    float4 rows = EARLY ? *own_rows : __ldg(own_rows);

    await_input(stamp);
    const f16* inputs[COLUMNS];
    UNROLL for (int column = 0; column < COLUMNS; column++)
        inputs[column] = column_input(args, work.item.first + min(column, count - 1)) + split * SPLIT_CHUNKS * CHUNK;
    for (int piece = threadIdx.x; piece < SPLIT_CHUNKS * 8; piece += THREADS)
        UNROLL for (int column = 0; column < COLUMNS; column++)
            if (column < count) copy_async(shared_address(columns) + column * COLUMN_BYTES + piece * 16, inputs[column] + piece * 8);
    commit_copies();
    constexpr int OWN_COLUMNS = COLUMNS > 1 ? 2 : 1;
    Target targets[OWN_COLUMNS];
    UNROLL for (int i = 0; i < OWN_COLUMNS; i++)
        targets[i] = find_target(args, work, work.item.first + min(lane % 4 * 2 + i, count - 1), pair);
    await_copies<0>();
    __syncthreads();

    u32 address = shared_address(columns) + min(lane % 8, count - 1) * COLUMN_BYTES + lane / 8 * 16 + Own::first(share) * CHUNK * 2;
    float sums[2][4] = {};
    _Pragma("unroll 1") for (int base = 0; base < Own::ROUNDS; base += DEPTH) {
        UNROLL for (int i = 0; i < DEPTH; i++) {
            int round = base + i;
            if (!exists(round)) break;
            multiply_chunk<RAW_BYTES>(sums, ahead[i], address + round * Own::STRIDE * CHUNK * 2);
            if (DEPTH < Own::ROUNDS && exists(round + DEPTH))
                load_chunk<FromGlobal>(ahead[i], weights + (round + DEPTH) * Own::STRIDE * CHUNK_BYTES, lane);
        }
    }

    float4 sum = join_chains(sums);
    if (INPUT_WARPS > 1) {
        partial[threadIdx.x] = sum;
        __syncthreads();
        if (share) return;
        sum = add_partials<INPUT_WARPS>(partial + threadIdx.x, 32);
    }
    if (RAW_BYTES) rows.x /= BYTE_UNIT, rows.y /= BYTE_UNIT;
    if (wanted_tile >= TILES || pair >= PAIRS) return;
    UNROLL for (int i = 0; i < OWN_COLUMNS; i++)
        if (lane % 4 * 2 + i < count) finish_pair(args, targets[i], pair, rows, i ? sum.y : sum.x, i ? sum.w : sum.z, split);
}
