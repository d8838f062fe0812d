// The gated delta rule, token by token, for what follows a batch entry's chunks; then its gated norm.
// The state stays in registers throughout: four threads share a value's column, each with a quarter
// of the keys. Tokens are staged STAGE at a time. Grid: (batch entries, STATE_HEADS).

constexpr int THREADS = 4 * DIM, QUADS = DIM / 16, STAGE = DIM > 64 ? 8 : 16;

DEVICE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
DEVICE float sum_of_four(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel(RecurrentArgs args, u64* stamp) {
    __shared__ HeadStep steps[STAGE];
    __shared__ float reads[STAGE][DIM];
    launch_dependents();
    SeqInfo seq = args.seqs[blockIdx.x];
    u32 head = blockIdx.y, column = threadIdx.x / 4, quarter = threadIdx.x % 4;
    u32 chunked = chunked_tokens(args, seq);
    if (chunked) seq.state_from = seq.state_to;
    bool resumes = seq.tokens > chunked && seq.state_from >= 0;
    if (resumes && threadIdx.x == 0) prefetch_range((const u8*)head_state(args, seq.state_from, head), DIM * DIM * 4);
    await_inputs(stamp);
    if (seq.tokens == chunked) return;

    float4 state[QUADS] = {};
    if (resumes) UNROLL for (int i = 0; i < QUADS; i++) state[i] = ((const float4*)head_state(args, seq.state_from, head))[i * THREADS + threadIdx.x];

    for (u32 done = chunked; done < seq.tokens; done += STAGE) {
        u32 first = seq.first_token + done, count = min(seq.tokens - done, (u32)STAGE);
        fetch_steps(args, steps, first, count, head);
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
            for (int dim = threadIdx.x % 32; dim < DIM; dim += 32) squares += reads[token][dim] * reads[token][dim];
            float scale = rsqrtf(warp_reduce(squares, Sum()) / DIM + NORM_EPS);
            for (int dim = threadIdx.x % 32; dim < DIM; dim += 32) write_read(args, first + token, head, dim, reads[token][dim] * scale * steps[token].gate[dim]);
        }
        __syncthreads();
    }
    UNROLL for (int i = 0; i < QUADS; i++) ((float4*)head_state(args, seq.state_to, head))[i * THREADS + threadIdx.x] = state[i];
}
