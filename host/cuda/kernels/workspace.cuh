// What the workspace's kernels share. `ws_core::Workspace` defines the arithmetic.

constexpr float WORKSPACE_EPS = 1e-6f;

// The workspace's part in one output's pass, in the step's metadata.
struct alignas(16) WorkInfo {
    const float* slots;  // [SLOTS][SLOT_DIM], before the step.
    float* kept;         // Where the new ones stay for the next step; null if the output has no workspace.
    int entry;  // Of the first synthesised entry: page * PAGE_TOKENS + offset.
    u32 entry_count;
    u32 offer_count, offers;  // `offers` indexes the lists.
    float kv_bias[HOOKS], delta_strength[HOOKS];
};

// One output's norms, for each hook.
struct Norms {
    float write[HOOKS], kv[HOOKS];
    float share[HOOKS];  // What clipping left of the write.
};

// A whole warp's dot product.
DEVICE float warp_dot(const float* a, const float* b, int length) {
    float sum = 0.f;
    _Pragma("unroll 8") for (int at = threadIdx.x % 32; at < length; at += 32) sum += a[at] * b[at];
    return warp_reduce(sum, Sum());
}
