// Turns the projector's product into keys and values, and puts them in the cache with their bias.
// Grid: (HOOKS, outputs).

constexpr int KV = KV_HEADS * HEAD_DIM, HALF = HEAD_DIM / 2;

struct HookCache {
    f16* pages;  // Null for a window layer, or one on another device.
    float* biases;
};

struct WriteArgs {
    const WorkInfo* work;
    const u32* output_tokens;
    const float2* rotations;
    const float* projections;  // [outputs][NVIRT][PROJECTORS][2 KV]
    const float *head_scale, *entry_bias, *logit_bias;
    const HookCache* caches;
    Norms* norms;
    u32* clamps;
};

extern "C" __global__ void __launch_bounds__(1024) kernel(WriteArgs args, u64* stamp) {
    launch_dependents();
    int hook = blockIdx.x, output = blockIdx.y;
    const WorkInfo& work = args.work[output];
    HookCache cache = args.caches[hook];
    int count = cache.pages ? work.entry_count : 0, first = work.entry;
    const float2* rotations = args.rotations + args.output_tokens[output] * HALF;
    const float* scales = args.head_scale + hook * 2 * KV_HEADS;
    const float* biases = args.entry_bias + hook * NVIRT * 2 * KV;
    for (int at = threadIdx.x * 32; at < count * 2 * KV; at += blockDim.x * 32) prefetch(biases + at);
    float logit_bias = args.logit_bias[hook] + work.kv_bias[hook];
    await_inputs(stamp);

    float squares = 0.f;
    for (int cell = threadIdx.x; cell < count * KV; cell += blockDim.x) {
        // Neighbouring threads take one dim of each entry, since a page holds those values together.
        int entry = cell % count, head = cell / count / HALF, pair = cell / count % HALF;
        bool is_key = head < KV_HEADS;
        const float* projection = args.projections + (u64)((output * NVIRT + entry) * PROJECTORS + hook % PROJECTORS) * 2 * KV;
        auto number = [&](int dim) { return projection[head * HEAD_DIM + dim] * scales[head] + biases[entry * 2 * KV + head * HEAD_DIM + dim]; };
        float a = number(is_key ? pair : 2 * pair), b = number(is_key ? pair + HALF : 2 * pair + 1);
        squares += a * a + b * b;
        store_kv_pair(cache.pages, first + entry, head, 2 * pair, checked(args.clamps, is_key ? rotate(a, b, rotations[pair]) : pack_finite(a, b), args.output_tokens[output]));
    }
    if (threadIdx.x < count) cache.biases[first + threadIdx.x] = logit_bias;
    squares = block_reduce(squares, Sum(), 0.f);
    if (threadIdx.x == 0) args.norms[output].kv[hook] = sqrtf(squares);
}
