// Second half of a round: gates the update into the slots. The last round reports to the host.
// Grid: (outputs).

struct WorkspaceOutput {
    Norms norms;
    float probes[HOOKS * PROBE_DIM], slots[SLOTS * SLOT_DIM];
};

struct UpdateArgs {
    const WorkInfo* work;
    const float* updates;  // [outputs][SLOTS][2 SLOT_DIM]
    const float* previous;  // As `slots`, or null in the first round.
    float* slots;           // [outputs][SLOTS][SLOT_DIM]
    const float* probes;
    const Norms* norms;
    WorkspaceOutput* workspace_out;  // In host memory; null before the last round.
};

extern "C" __global__ void __launch_bounds__(1024) kernel(UpdateArgs args, u64* stamp) {
    launch_dependents();
    int output = blockIdx.x;
    const WorkInfo& work = args.work[output];
    float* kept = work.kept;
    await_inputs(stamp);
    if (!kept) return;

    WorkspaceOutput* result = args.workspace_out + output;
    const float* old = args.previous ? args.previous + output * SLOTS * SLOT_DIM : work.slots;
    float* next = args.workspace_out ? kept : args.slots + output * SLOTS * SLOT_DIM;
    for (int cell = threadIdx.x; cell < SLOTS * SLOT_DIM; cell += blockDim.x) {
        const float* update = args.updates + (output * SLOTS + cell / SLOT_DIM) * 2 * SLOT_DIM + cell % SLOT_DIM;
        float value = old[cell] + sigmoid(update[0]) * (tanhf(update[SLOT_DIM]) - old[cell]);
        next[cell] = value;
        if (args.workspace_out) result->slots[cell] = value;
    }
    if (!args.workspace_out) return;
    for (int cell = threadIdx.x; cell < HOOKS * PROBE_DIM; cell += blockDim.x)
        result->probes[cell] = args.probes[(cell / PROBE_DIM * gridDim.x + output) * PROBE_STRIDE + cell % PROBE_DIM];
    if (threadIdx.x < 3 * HOOKS) ((float*)&result->norms)[threadIdx.x] = ((const float*)(args.norms + output))[threadIdx.x];
}
