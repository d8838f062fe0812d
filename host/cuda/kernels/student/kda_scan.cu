// The gated delta rule for one head of one batch entry, then its gated norm. The state stays in
// registers throughout: four threads share a value's column, each with a quarter of the keys.
// Tokens are staged STAGE at a time. Grid: (batch entries, HEADS).

constexpr int THREADS = 4 * HEAD_DIM, QUADS = HEAD_DIM / 16, STAGE = HEAD_DIM > 64 ? 8 : 16;
constexpr int STEP_QUADS = sizeof(HeadStep) / 16;

DEVICE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
DEVICE float sum_of_four(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel(KdaArgs args, u64* stamp) {
    __shared__ HeadStep steps[STAGE];
    __shared__ float reads[STAGE][HEAD_DIM];
    launch_dependents();
    SeqInfo seq = args.seqs[blockIdx.x];
    u32 head = blockIdx.y, column = threadIdx.x / 4, quarter = threadIdx.x % 4;
    bool resumes = seq.tokens > 0 && seq.state_from >= 0;
    if (resumes && threadIdx.x == 0) prefetch_range((const u8*)head_state(args, seq.state_from, head), HEAD_DIM * HEAD_DIM * 4);
    await_inputs(stamp);
    if (seq.tokens == 0) return;

    float4 state[QUADS] = {};
    if (resumes) UNROLL for (int i = 0; i < QUADS; i++) state[i] = ((const float4*)head_state(args, seq.state_from, head))[i * THREADS + threadIdx.x];

    for (u32 done = 0; done < seq.tokens; done += STAGE) {
        u32 first = seq.first_token + done, count = min(seq.tokens - done, (u32)STAGE);
        for (int at = threadIdx.x; at < count * STEP_QUADS; at += THREADS)
            copy_async(shared_address(steps) + at * 16, (const float4*)(args.steps + (u64)(first + at / STEP_QUADS) * HEADS + head) + at % STEP_QUADS);
        commit_copies();
        await_copies<0>();
        __syncthreads();

        for (int token = 0; token < count; token++) {
            const HeadStep& step = steps[token];
            float4 keys[QUADS];
            float held = 0.f, read = 0.f;
            UNROLL for (int i = 0; i < QUADS; i++) {
                float4 decay = ((const float4*)step.decay)[i * 4 + quarter];
                keys[i] = ((const float4*)step.key)[i * 4 + quarter];
                state[i] = {state[i].x * decay.x, state[i].y * decay.y, state[i].z * decay.z, state[i].w * decay.w};
                held += dot(state[i], keys[i]);
            }
            float write = step.strength * (step.value[column] - sum_of_four(held));
            UNROLL for (int i = 0; i < QUADS; i++) {
                state[i] = {state[i].x + keys[i].x * write, state[i].y + keys[i].y * write, state[i].z + keys[i].z * write, state[i].w + keys[i].w * write};
                read += dot(state[i], ((const float4*)step.query)[i * 4 + quarter]);
            }
            read = sum_of_four(read);
            if (quarter == 0) reads[token][column] = read;
        }
        __syncthreads();

        for (int token = threadIdx.x / 32; token < count; token += THREADS / 32) {
            float squares = 0.f;
            for (int dim = threadIdx.x % 32; dim < HEAD_DIM; dim += 32) squares += reads[token][dim] * reads[token][dim];
            float scale = rsqrtf(warp_reduce(squares, Sum()) / HEAD_DIM + NORM_EPS);
            f16* output = args.output + (u64)(first + token) * padded(WIDTH) + head * HEAD_DIM;
            for (int dim = threadIdx.x % 32; dim < HEAD_DIM; dim += 32) output[dim] = checked(args.clamps, pack_f16(reads[token][dim] * scale * steps[token].gate[dim], 0.f), first + token);
        }
        __syncthreads();
    }
    UNROLL for (int i = 0; i < QUADS; i++) ((float4*)head_state(args, seq.state_to, head))[i * THREADS + threadIdx.x] = state[i];
}
