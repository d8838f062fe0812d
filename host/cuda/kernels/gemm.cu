// GEMM: a product with up to COLUMNS columns a block, for large batches and prefill.
//
// Each of WARPS warps owns one tile. Weights and columns stream through STAGES stages of shared
// memory; weights are decoded in registers and become the tensor cores' left operand, through
// `wgmma` on Hopper and `mma` elsewhere. Grid: (row blocks, items, SPLITS) when routed, so that
// neighbours share columns; else (items, row blocks, SPLITS), so that they share weights.
// A block is SHARES such sets of warps, each with its own stages and its own run of the inputs.
// Under DETERMINISTIC that run is one of the GROUPS of a row's SEGMENTS.

constexpr int THREADS = 32 * WARPS;  // Of one share.
constexpr int SHARE_CHUNKS = ceil_div(CHUNKS, SPLITS * SHARES);
constexpr int COLUMN_STAGE = COLUMNS * CHUNK * 2, WEIGHT_STAGE = WARPS * CHUNK_BYTES;
constexpr int SHARE_BYTES = ceil_div(STAGES * (COLUMN_STAGE + WEIGHT_STAGE), 1024) * 1024;
constexpr int AHEAD = STAGES - 2;  // One stage is being decoded, and the tensor cores may still read another.

// sums += weights * (WIDTH columns at `stage`), over one chunk. A column is 128 bytes, and its
// 16-byte piece p lies at p ^ (column % 8): the swizzle that `wgmma` expects.
template <int WIDTH> DEVICE void multiply(float (&sums)[WIDTH / 2], const u32 (&a)[4][4], u32 stage, int lane) {
#if HOPPER
    u64 descriptor = (stage >> 4 & 0x3fff) | 1ull << 16 | 64ull << 32 | 1ull << 62;
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLL for (int step = 0; step < 4; step++) wgmma(sums, a[step], descriptor + 2 * step);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
#else
    UNROLL for (int half = 0; half < 2; half++)
        UNROLL for (int group = 0; group < WIDTH / 8; group++) {
            uint4 b = load_columns(stage + (group * 8 + lane % 8) * 128 + ((half * 4 + lane / 8) ^ lane % 8) * 16);
            mma(sums + 4 * group, a[2 * half], b.x, b.y);
            mma(sums + 4 * group, a[2 * half + 1], b.z, b.w);
        }
#endif
}

// Waits for the tensor cores. ptxas serialises every `wgmma` unless this follows the main loop
// directly.
template <int COUNT> DEVICE void drain(float (&sums)[COUNT]) {
#if HOPPER
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
#endif
}

DEVICE void sync_share(u32 share) {
    if (SHARES == 1) __syncthreads();
    else asm volatile("bar.sync %0, %1;" ::"r"(share + 1), "n"(THREADS) : "memory");
}

// Leaves the whole block's sums with share 0. `spare` is the thread's address in the first of its
// share's stages.
template <int COUNT> DEVICE void join_shares(float (&sums)[COUNT], u32 share, float* spare) {
    sync_share(share);
    if (share) UNROLL for (int i = 0; i < COUNT; i++) spare[i * THREADS] = sums[i];
    __syncthreads();
    if (share) return;
    UNROLL for (int other = 1; other < SHARES; other++)
        UNROLL for (int i = 0; i < COUNT; i++) sums[i] += spare[other * (SHARE_BYTES / 4) + i * THREADS];
}

template <int WIDTH> DEVICE void run(const MatmulArgs& args, const Work& work, u32 row_block, u64* stamp) {
    extern __shared__ uint4 memory[];
    u32 share = SHARES > 1 ? __shfl_sync(ALL_LANES, threadIdx.x / THREADS, 0) : 0, thread = threadIdx.x - share * THREADS;
    u32 columns = ((shared_address(memory) + 1023) & ~1023u) + share * SHARE_BYTES;
    int lane = thread % 32, warp = thread / 32;
    u32 staged_weights = columns + STAGES * COLUMN_STAGE + warp * CHUNK_BYTES;
    const u8* staged = (const u8*)memory + (staged_weights - shared_address(memory));
    u32 tile = min(row_block * WARPS + warp, TILES - 1), count = work.item.count;
    int first = (blockIdx.z * SHARES + share) * SHARE_CHUNKS, chunks = SPLITS * SHARES > 1 ? min(SHARE_CHUNKS, CHUNKS - first) : CHUNKS;
    auto start_of = [&](int own) { return segment_start(share * (SEGMENTS / SHARES) + own, SEGMENTS, CHUNKS); };
    if (DETERMINISTIC) first = start_of(0), chunks = start_of(SEGMENTS / SHARES) - first;
    const u8* weights = tile_weights(args, work.item.expert, tile) + first * CHUNK_BYTES + lane * 16;

    auto fetch_weights = [&](int chunk, int stage) {
        copy_chunk(staged_weights + stage * WEIGHT_STAGE + lane * 16, weights + chunk * CHUNK_BYTES, lane);
    };
    for (int chunk = 0; chunk < min(AHEAD, chunks); chunk++) fetch_weights(chunk, chunk);
    await_input(stamp);
    // Columns past `count` keep whatever shared memory held; their sums are never used.
    constexpr int PIECES = ceil_div(WIDTH * 8, THREADS);
    u32 own_column = thread / 8, own_piece = thread % 8;
    const f16* inputs[PIECES];
    UNROLL for (int i = 0; i < PIECES; i++)
        inputs[i] = column_input(args, work.item.first + min(own_column + i * THREADS / 8, count - 1)) + first * CHUNK + own_piece * 8;
    u32 own_address = columns + own_column * 128 + (own_piece ^ own_column % 8) * 16;
    auto fetch_columns = [&](int chunk, int stage) {
        UNROLL for (int i = 0; i < PIECES; i++)
            if (own_column + i * THREADS / 8 < count)
                copy_async(own_address + stage * COLUMN_STAGE + i * THREADS * 16, inputs[i] + chunk * CHUNK);
    };
    UNROLL for (int chunk = 0; chunk < AHEAD; chunk++) {
        if (chunk < chunks) fetch_columns(chunk, chunk);
        commit_copies();
    }

    float sums[WIDTH / 2] = {};
    int stage = 0, free_stage = AHEAD;
    auto advance = [&](int chunk, u32 (&a)[4][4]) {
        await_copies<AHEAD - 1>();
#if HOPPER
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
        sync_share(share);
        Packed packed;
        load_chunk<FromShared>(packed, staged + stage * WEIGHT_STAGE, lane);
        if (chunk + AHEAD < chunks) {
            fetch_weights(chunk + AHEAD, free_stage);
            fetch_columns(chunk + AHEAD, free_stage);
        }
        commit_copies();
        UNROLL for (int step = 0; step < 4; step++) {
            decode(a[step], packed, step);
            // Pins the decoding here: `wgmma`s are serialised if it sinks between them.
            UNROLL for (int r = 0; r < 4; r++) asm volatile("" : "+r"(a[step][r])::"memory");
        }
        multiply<WIDTH>(sums, a, columns + stage * COLUMN_STAGE, lane);
        stage = stage + 1 == STAGES ? 0 : stage + 1;
        free_stage = free_stage + 1 == STAGES ? 0 : free_stage + 1;
    };
    // Two sets of operands, since the tensor cores read one while the next is decoded.
    u32 even[4][4], odd[4][4];
    auto accumulate = [&](int begin, int end) {
        UNROLL for (int i = 0; i < WIDTH / 2; i++) asm volatile("" : "+f"(sums[i])::"memory");
        _Pragma("unroll 1") for (int chunk = begin; chunk + 1 < end; chunk += 2) {
            advance(chunk, even);
            advance(chunk + 1, odd);
        }
        drain(sums);
        if (end > begin && (end - begin) % 2) {
            advance(end - 1, even);
            drain(sums);
        }
    };
#if DETERMINISTIC
    float totals[WIDTH / 2] = {};
    _Pragma("unroll 1") for (int segment = 0; segment < SEGMENTS / SHARES; segment++) {
        accumulate(start_of(segment) - first, start_of(segment + 1) - first);
        UNROLL for (int i = 0; i < WIDTH / 2; i++) totals[i] += sums[i], sums[i] = 0.f;
    }
    UNROLL for (int i = 0; i < WIDTH / 2; i++) sums[i] = totals[i];
#else
    accumulate(0, chunks);
#endif
    if (SHARES > 1) join_shares(sums, share, (float*)memory + (columns - shared_address(memory)) / 4 + thread);

    u32 pair = (row_block * WARPS + warp) * 8 + lane / 4;
    if (share || pair >= PAIRS) return;
    float4 rows = __ldg(args.rows + work.item.expert * TILES * 8 + pair);
    // Targets are read a batch at a time, so that their latencies overlap.
    constexpr int BATCH = WIDTH < 32 ? WIDTH / 4 : 8;
    UNROLL for (int base = 0; base < WIDTH / 4; base += BATCH) {
        auto column = [&](int i) { return (u32)((base + i) / 2 * 8 + lane % 4 * 2 + i % 2); };
        Target targets[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) targets[i] = find_target(args, work, work.item.first + min(column(i), count - 1), pair);
        UNROLL for (int i = 0; i < BATCH; i++) {
            const float* own = sums + (base + i) / 2 * 4 + i % 2;
            if (column(i) < count) finish_pair(args, targets[i], pair, rows, own[0], own[2], blockIdx.z);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS * SHARES, BLOCKS_PER_SM) kernel(MatmulArgs args, u64* stamp) {
    constexpr bool ROUTED = ROUTING != ROUTING_NONE;
    u32 row_block = ROUTED ? blockIdx.x : blockIdx.y;
    Work work = begin_work(args, ROUTED ? blockIdx.y : blockIdx.x, COLUMNS, stamp);
    u32 count = __shfl_sync(ALL_LANES, work.item.count, 0);
    if (count == 0) return;
    // An expert's last item is often nearly empty.
    if constexpr (ROUTED && COLUMNS >= 64)
        if (count <= COLUMNS / 4) return run<COLUMNS / 4>(args, work, row_block, stamp);
    if constexpr (ROUTED && COLUMNS >= 32)
        if (count <= COLUMNS / 2) return run<COLUMNS / 2>(args, work, row_block, stamp);
    run<COLUMNS>(args, work, row_block, stamp);
}
