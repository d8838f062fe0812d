// Turns a chunk's steps into ChunkSteps, so that `carry.cu` can take them all at once. This is the
// WY form of the delta rule. Decays are only ever multiplied, so one of zero does no harm.
// Grid: (tokens / CHUNK_TOKENS, STATE_HEADS): at most one chunk starts among a block's tokens.

constexpr int SHARERS = 8, THREADS = CHUNK_TOKENS * SHARERS, OWN = DIM / SHARERS;

extern "C" __global__ void __launch_bounds__(THREADS) kernel(RecurrentArgs args, u64* stamp) {
    __shared__ HeadStep steps[CHUNK_TOKENS];
    // [i][j]: token j's key, decayed until token i, times token i's key and its query.
    __shared__ float2 overlaps[CHUNK_TOKENS][CHUNK_TOKENS];
    launch_dependents();
    u32 head = blockIdx.y, token = blockIdx.x * CHUNK_TOKENS + threadIdx.x % CHUNK_TOKENS;
    u32 number = token < args.token_count ? args.tokens[token].seq : 0;
    SeqInfo seq = number ? args.seqs[number - 1] : SeqInfo{};
    u32 index = token - seq.first_token;
    u32 starts = __ballot_sync(ALL_LANES, index % CHUNK_TOKENS == 0 && index < chunked_tokens(args, seq));
    await_inputs(stamp);
    if (!starts) return;
    u32 first = blockIdx.x * CHUNK_TOKENS + __ffs(starts) - 1;
    fetch_steps(args, steps, first, CHUNK_TOKENS, head);
    await_copies<0>();
    __syncthreads();

    int earlier = threadIdx.x / SHARERS, sharer = threadIdx.x % SHARERS;
    float key[OWN] = {};
    for (int later = 0; later < CHUNK_TOKENS; later++) {
        const HeadStep& step = steps[later];
        float2 sum = {};
        UNROLL for (int i = 0, dim = sharer; i < OWN; i++, dim += SHARERS) {
            key[i] = later == earlier ? step.key[dim] : key[i] * step.decay[dim];
            sum.x += key[i] * step.key[dim], sum.y += key[i] * step.query[dim];
        }
        UNROLL for (int lanes = 1; lanes < SHARERS; lanes *= 2)
            sum.x += __shfl_xor_sync(ALL_LANES, sum.x, lanes), sum.y += __shfl_xor_sync(ALL_LANES, sum.y, lanes);
        if (sharer == 0) overlaps[later][earlier] = sum;
    }
    __syncthreads();

    auto result = [&](int i) -> ChunkStep& { return *(ChunkStep*)head_step(args, first + i, head); };
    ((u32*)result(earlier).overlaps)[sharer] = pack_f16(overlaps[earlier][2 * sharer].y, overlaps[earlier][2 * sharer + 1].y);
    static_assert(DIM <= THREADS);
    if (int dim = threadIdx.x; dim < DIM) {
        float erase[CHUNK_TOKENS], value[CHUNK_TOKENS], kept = 1.f;
        UNROLL for (int i = 0; i < CHUNK_TOKENS; i++) {
            kept *= steps[i].decay[dim];
            erase[i] = -kept * steps[i].key[dim], value[i] = steps[i].value[dim];
            UNROLL for (int j = 0; j < i; j++) erase[i] -= overlaps[i][j].x * erase[j], value[i] -= overlaps[i][j].x * value[j];
            erase[i] *= steps[i].strength, value[i] *= steps[i].strength;
            result(i).query[dim] = pack_f16(kept * steps[i].query[dim], 0.f);
            result(i).erase[dim] = pack_f16(erase[i], 0.f);
            result(i).value[dim] = value[i];
        }
        result(1).decay[dim] = kept;
        kept = 1.f;
        UNROLL for (int i = CHUNK_TOKENS - 2; i >= 0; i -= 2) {
            float of_even = kept * steps[i + 1].decay[dim];
            result(i).key_pairs[dim] = pack_f16(of_even * steps[i].key[dim], kept * steps[i + 1].key[dim]);
            kept = of_even * steps[i].decay[dim];
        }
    }
}
