// Reads and edits one half of a layer: the product in `parts`, which is attn_out or mlp_out, and then
// the residual with that added. Grid: (tokens).
//
// An edited token's sum is left in the residual and its parts are zeroed, so the next norm needs no
// change.
//
// A top-k SAE's clamp needs each token's floor, which takes the whole encoder. So a preview, which
// edits nothing, gives the host what the clamp will measure, and the host fills in the floors.

#define OP_ADD 0
#define OP_CLAMP 1
#define OP_JOINT_CLAMP 2
#define OP_REPLACE 3
#define OP_PROJECT 4
#define OP_CAPTURE 5

struct Tap {
    const float4 *read, *write;
    float* reading;  // In host memory: [tokens][1] or [tokens][HIDDEN]; for a top-k clamp, then [tokens] floors.
    u32 first, end;  // Tokens of the step.
    u32 point;       // 4 * layer + site.
    u32 op;
    float bias, floor, value;
    u32 unused;
};

struct TapArgs {
    float4* residual;  // [tokens][HIDDEN]
    float4* parts;     // [tokens][part_count][HIDDEN]
    const TokenInfo* tokens;
    const u32* starts;  // Batch entry i has the taps from starts[i] to starts[i + 1].
    const Tap* taps;
    u32 half_layer, part_count;
    u32 sites;  // Bit 0 for the product and bit 1 for the residual, which more work can come between.
    u32 is_preview;
};

extern "C" __global__ void __launch_bounds__(THREADS) kernel(TapArgs args, u64* stamp) {
    launch_dependents();
    u32 token = blockIdx.x, seq = args.tokens[token].seq;
    u32 begin = seq ? args.starts[seq - 1] : 0, end = seq ? args.starts[seq] : 0;
    bool is_tapped = false;
    for (u32 index = begin + threadIdx.x; index < end; index += THREADS) {
        const Tap& tap = args.taps[index];
        is_tapped |= tap.point / 2 == args.half_layer && args.sites >> tap.point % 2 & 1 && tap.first <= token && token < tap.end;
    }
    is_tapped = __syncthreads_or(is_tapped);
    // An idle block waits too, since the next kernel waits only for this one.
    await_inputs(stamp);
    if (!is_tapped) return;

    float4 *residual = args.residual + (u64)token * QUADS, *parts = args.parts + (u64)token * args.part_count * QUADS;
    float4 x[EACH] = {}, before[EACH] = {};
    for (u32 part = 0; part < args.part_count; part++) FOR_OWN_QUADS x[i] = add_scaled(x[i], parts[part * QUADS + at], 1.f);
    bool is_edited = false;
    for (u32 site = 0; site < 2; site++) {
        if (site == 1) FOR_OWN_QUADS x[i] = add_scaled(x[i], residual[at], 1.f);
        if (!(args.sites >> site & 1)) continue;
        float cut = 0.f;
        bool has_cut = false;
        for (u32 index = begin; index < end; index++) {
            Tap tap = args.taps[index];
            if (tap.point != 2 * args.half_layer + site || token < tap.first || token >= tap.end) continue;
            if (tap.op != OP_JOINT_CLAMP) {
                FOR_OWN_QUADS before[i] = x[i];
                has_cut = tap.op == OP_CLAMP && tap.reading;
                if (has_cut) cut = tap.reading[(u64)(tap.end - tap.first) * HIDDEN + token - tap.first];
            }
            is_edited |= tap.op < OP_PROJECT;
            float level = 0.f;
            if (tap.read) {
                FOR_OWN_QUADS level += dot(tap.read[at], before[i]);
                level = block_reduce(level, Sum(), 0.f) + tap.bias;
            }
            if (tap.op == OP_CAPTURE || (tap.op == OP_CLAMP && has_cut && args.is_preview)) {
                FOR_OWN_QUADS ((float4*)tap.reading)[(u64)(token - tap.first) * QUADS + at] = x[i];
            }
            if (tap.op == OP_PROJECT) {
                if (threadIdx.x == 0) tap.reading[token - tap.first] = level;
            } else if (tap.op == OP_REPLACE) {
                FOR_OWN_QUADS x[i] = tap.write[at];
            } else if (tap.op != OP_CAPTURE) {
                bool is_active = level > tap.floor && (!has_cut || level > cut);
                float scale = tap.op == OP_ADD ? 1.f : tap.value - (is_active ? level : 0.f);
                FOR_OWN_QUADS x[i] = add_scaled(x[i], tap.write[at], scale);
            }
        }
    }
    if (!is_edited || args.is_preview) return;
    FOR_OWN_QUADS residual[at] = x[i];
    for (u32 part = 0; part < args.part_count; part++) FOR_OWN_QUADS parts[part * QUADS + at] = {0.f, 0.f, 0.f, 0.f};
}
