// Lists a few more than each output's `count` largest logits, for the host to sort.
// Grid: (outputs).
//
// At least `count` logits are as large as the count-th largest of the threads' own maxima.

struct TopArgs {
    const float* logits;
    uint2* lists;  // In host memory: [outputs][1 + LIST_LENGTH]. First how many qualify, then (token, logit).
    u32 count, unused;
};

extern "C" __global__ void __launch_bounds__(1024) kernel(TopArgs args, u64*) {
    __shared__ float maxima[1024];
    __shared__ u32 found;
    const float* logits = args.logits + (u64)blockIdx.x * LOGIT_STRIDE;
    float own = NEG_INF;
    _Pragma("unroll 16") for (u32 token = threadIdx.x; token < VOCAB; token += 1024) own = fmaxf(own, logits[token]);
    maxima[threadIdx.x] = own;
    if (threadIdx.x == 0) found = 0;
    __syncthreads();
    u32 as_large = 0;
    for (int other = 0; other < 1024; other++) as_large += maxima[other] >= own;
    float floor = block_reduce(as_large >= args.count ? own : NEG_INF, Max(), NEG_INF);

    uint2* list = args.lists + blockIdx.x * (1 + LIST_LENGTH);
    if (own >= floor)
        _Pragma("unroll 16") for (u32 token = threadIdx.x; token < VOCAB; token += 1024) {
            float logit = __ldg(logits + token);
            if (logit < floor) continue;
            u32 at = atomicAdd(&found, 1);
            if (at < LIST_LENGTH) list[1 + at] = {token, __float_as_uint(logit)};
        }
    __syncthreads();
    if (threadIdx.x == 0) list[0] = {found, 0};
}
