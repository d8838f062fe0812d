// First half of a round of slot attention: the slots compete for the probes and the offers. What
// each wins, and its own state, become the input of the update's product. Grid: (outputs).

constexpr int CANDIDATES = HOOKS + MAX_OFFERS;

struct AttendArgs {
    const WorkInfo* work;
    const float* lists;
    const float *initial, *query;
    const float* probes;  // [HOOKS][outputs][PROBE_STRIDE]
    const float* slots;   // [outputs][SLOTS][SLOT_DIM] from the last round; null in the first.
    f16* inputs;          // [outputs][SLOTS][padded (PROBE_DIM + SLOT_DIM)]
};

extern "C" __global__ void __launch_bounds__(1024) kernel(AttendArgs args, u64* stamp) {
    extern __shared__ float states[];  // [SLOTS][SLOT_DIM], then the queries: [SLOTS][PROBE_DIM]
    __shared__ float shares[CANDIDATES][SLOTS];
    float* queries = states + SLOTS * SLOT_DIM;
    launch_dependents();
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, output = blockIdx.x;
    const WorkInfo& work = args.work[output];
    // The first round's queries need nothing from this step, so they overlap the kernels before.
    if (args.slots) await_inputs(stamp);
    if (warp < SLOTS) {
        const float* slot = (args.slots ? args.slots + output * SLOTS * SLOT_DIM : work.slots) + warp * SLOT_DIM;
        float* state = states + warp * SLOT_DIM;
        UNROLL for (int dim = lane; dim < SLOT_DIM; dim += 32) state[dim] = slot[dim] + args.initial[warp * SLOT_DIM + dim];
        float inverse = rsqrtf(warp_dot(state, state, SLOT_DIM) / SLOT_DIM + WORKSPACE_EPS);
        for (int dim = lane; dim < SLOT_DIM; dim += 32) state[dim] *= inverse;
    }
    for (int at = threadIdx.x * 32; at < PROBE_DIM * SLOT_DIM; at += blockDim.x * 32) prefetch(args.query + at);
    __syncthreads();
    for (int row = warp; row < PROBE_DIM; row += 32) {
        float sums[SLOTS] = {};
        _Pragma("unroll 8") for (int dim = lane; dim < SLOT_DIM; dim += 32) {
            float weight = args.query[row * SLOT_DIM + dim];
            UNROLL for (int slot = 0; slot < SLOTS; slot++) sums[slot] += weight * states[slot * SLOT_DIM + dim];
        }
        UNROLL for (int slot = 0; slot < SLOTS; slot++) {
            float sum = warp_reduce(sums[slot], Sum());
            if (lane == 0) queries[slot * PROBE_DIM + row] = sum * rsqrtf(PROBE_DIM);
        }
    }
    int count = HOOKS + work.offer_count;
    const float* offers = args.lists + work.offers;
    auto candidate = [&](int index) {
        return index < HOOKS ? args.probes + (index * gridDim.x + output) * PROBE_STRIDE : offers + (index - HOOKS) * PROBE_DIM;
    };
    __syncthreads();
    if (!args.slots) await_inputs(stamp);

    for (int index = warp; index < count; index += 32) {
        float score = NEG_INF;
        UNROLL for (int slot = 0; slot < SLOTS; slot++) {
            float sum = warp_dot(queries + slot * PROBE_DIM, candidate(index), PROBE_DIM);
            if (lane == slot) score = sum;
        }
        float share = __expf(score - warp_reduce(score, Max()));
        share /= warp_reduce(share, Sum());
        if (lane < SLOTS) shares[index][lane] = share;
    }
    __syncthreads();
    for (int cell = threadIdx.x; cell < SLOTS * (PROBE_DIM + SLOT_DIM); cell += blockDim.x) {
        int slot = cell / (PROBE_DIM + SLOT_DIM), dim = cell % (PROBE_DIM + SLOT_DIM);
        float sum = 0.f, total = WORKSPACE_EPS;
        if (dim < PROBE_DIM)
            for (int index = 0; index < count; index++) sum += shares[index][slot] * candidate(index)[dim], total += shares[index][slot];
        float value = dim < PROBE_DIM ? sum / total : states[slot * SLOT_DIM + dim - PROBE_DIM];
        args.inputs[(output * SLOTS + slot) * padded(PROBE_DIM + SLOT_DIM) + dim] = pack_f16(value, 0.f);
    }
}
