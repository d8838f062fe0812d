// Before the pass: blends the slots into the projector's inputs, and computes the deltas' gates.
// Grid: (outputs).

struct PrepareArgs {
    const WorkInfo* work;
    const float *mix, *delta_gate, *delta_gate_bias, *layer_gate;
    f16* blends;   // [outputs][NVIRT][padded SLOT_DIM]
    float* gates;  // [outputs][HOOKS][RANK]
};

extern "C" __global__ void __launch_bounds__(1024) kernel(PrepareArgs args, u64* stamp) {
    __shared__ float mean[SLOT_DIM], gates[HOOKS * RANK];
    launch_dependents();
    const WorkInfo& work = args.work[blockIdx.x];
    for (int dim = threadIdx.x; dim < SLOT_DIM; dim += blockDim.x) {
        float sum = 0.f;
        UNROLL for (int slot = 0; slot < SLOTS; slot++) sum += work.slots[slot * SLOT_DIM + dim];
        mean[dim] = sum / SLOTS;
    }
    __syncthreads();
    for (int gate = threadIdx.x / 32; gate < HOOKS * RANK; gate += 32) {
        float bias = args.delta_gate_bias[gate], scale = args.layer_gate[gate / RANK];
        float sum = warp_dot(args.delta_gate + gate * SLOT_DIM, mean, SLOT_DIM);
        if (threadIdx.x % 32 == 0) gates[gate] = sigmoid(sum + bias) * scale;
    }
    __syncthreads();
    await_inputs(stamp);

    for (int gate = threadIdx.x; gate < HOOKS * RANK; gate += blockDim.x) args.gates[blockIdx.x * HOOKS * RANK + gate] = gates[gate];
    for (int cell = threadIdx.x; cell < NVIRT * SLOT_DIM; cell += blockDim.x) {
        int entry = cell / SLOT_DIM, dim = cell % SLOT_DIM;
        float sum = 0.f;
        UNROLL for (int slot = 0; slot < SLOTS; slot++) sum += args.mix[entry * SLOTS + slot] * work.slots[slot * SLOT_DIM + dim];
        args.blends[(blockIdx.x * NVIRT + entry) * padded(SLOT_DIM) + dim] = pack_f16(sum, 0.f);
    }
}
