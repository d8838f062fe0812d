// Carries one head's state through a batch entry's chunks on the tensor cores, and writes their
// gated norms. A warp holds 16 value dims of the state, as the rows of `mma` sums. Chunks come
// through STAGES stages of shared memory. Grid: (batch entries, STATE_HEADS).

constexpr int WARPS = DIM / 16;

extern "C" __global__ void __launch_bounds__(32 * WARPS) kernel(RecurrentArgs args, u64* stamp) {
    extern __shared__ ChunkStep stages[];  // [STAGES][CHUNK_TOKENS]
    __shared__ float squares[WARPS][CHUNK_TOKENS];
    launch_dependents();
    SeqInfo seq = args.seqs[blockIdx.x];
    int head = blockIdx.y, warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    int chunks = chunked_tokens(args, seq) / CHUNK_TOKENS;
    await_inputs(stamp);
    if (chunks == 0) return;

    auto fetch = [&](int chunk) {
        fetch_steps(args, stages + chunk % STAGES * CHUNK_TOKENS, seq.first_token + chunk * CHUNK_TOKENS, chunk < chunks ? CHUNK_TOKENS : 0, head);
    };
    for (int chunk = 0; chunk < STAGES - 1; chunk++) fetch(chunk);
    // Sum i of group n lies in this row and column.
    auto row = [&](int i) { return 16 * warp + g + i / 2 * 8; };
    auto column = [&](int n, int i) { return 8 * n + 2 * t + i % 2; };
    float state[DIM / 8][4] = {};
    if (seq.state_from >= 0)
        UNROLL for (int n = 0; n < DIM / 8; n++)
            UNROLL for (int i = 0; i < 4; i++) state[n][i] = head_state(args, seq.state_from, head)[state_index(column(n, i), row(i))];

    for (int chunk = 0; chunk < chunks; chunk++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        fetch(chunk + STAGES - 1);
        const ChunkStep* steps = stages + chunk % STAGES * CHUNK_TOKENS;
        auto multiply = [&](float (&sums)[4], const u32 (&a)[4], const f16* inputs) { mma(sums, a, ((const u32*)inputs)[t], ((const u32*)inputs)[t + 4]); };
        float writes[2][4], reads[2][4] = {};  // Their columns are tokens.
        UNROLL for (int n = 0; n < 2; n++)
            UNROLL for (int i = 0; i < 4; i++) writes[n][i] = steps[column(n, i)].value[row(i)];
        u32 a[4], first = seq.first_token + chunk * CHUNK_TOKENS;
        // Two sets of sums, side by side, become the next product's left operand.
        auto as_operand = [&](const float (&left)[4], const float (&right)[4]) {
            UNROLL for (int i = 0; i < 2; i++) a[i] = pack_f16(left[2 * i], left[2 * i + 1]), a[i + 2] = pack_f16(right[2 * i], right[2 * i + 1]);
            UNROLL for (int i = 0; i < 4; i++) checked(args.clamps, a[i], first);
        };
        UNROLL for (int step = 0; step < DIM / 16; step++) {
            as_operand(state[2 * step], state[2 * step + 1]);
            UNROLL for (int n = 0; n < 2; n++)
                multiply(writes[n], a, steps[8 * n + g].erase + 16 * step), multiply(reads[n], a, steps[8 * n + g].query + 16 * step);
        }
        as_operand(writes[0], writes[1]);
        UNROLL for (int n = 0; n < 2; n++) multiply(reads[n], a, steps[8 * n + g].overlaps);
        UNROLL for (int n = 0; n < DIM / 8; n++) {
            UNROLL for (int i = 0; i < 4; i++) state[n][i] *= steps[1].decay[column(n, i)];
            mma(state[n], a, steps[2 * t].key_pairs[8 * n + g], steps[2 * t + 8].key_pairs[8 * n + g]);
        }

        UNROLL for (int n = 0; n < 2; n++)
            UNROLL for (int i = 0; i < 2; i++) {
                float sum = reads[n][i] * reads[n][i] + reads[n][i + 2] * reads[n][i + 2];
                UNROLL for (int lanes = 4; lanes < 32; lanes *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, lanes);
                if (g == 0) squares[warp][column(n, i)] = sum;
            }
        __syncthreads();
        UNROLL for (int n = 0; n < 2; n++)
            UNROLL for (int i = 0; i < 4; i++) {
                int token = column(n, i);
                float sum = 0.f;
                UNROLL for (int other = 0; other < WARPS; other++) sum += squares[other][token];
                float value = reads[n][i] * rsqrtf(sum / DIM + NORM_EPS) * steps[token].gate[row(i)];
                write_read(args, first + token, head, row(i), value);
            }
    }
    UNROLL for (int n = 0; n < DIM / 8; n++)
        UNROLL for (int i = 0; i < 4; i++) head_state(args, seq.state_to, head)[state_index(column(n, i), row(i))] = state[n][i];
}
