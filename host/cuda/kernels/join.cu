// Finishes a block's output where that takes more than adding up its PARTS. The result is left in the
// first part, and the others are zeroed. Grid: (tokens).

struct JoinArgs {
    float4* parts;       // [tokens][PARTS][HIDDEN]
    const float4* side;  // [tokens][HIDDEN]: from a dense block beside the experts. Null for none.
    // A shared expert's result is scaled by the sigmoid of this row's product with `normed`.
    const float4* share;
    const f16* normed;
    const float4 *side_gain, *parts_gain;  // Otherwise, each of the two has a norm.
    const float4* gain;                    // Of a norm over their sum. Null for none.
};

DEVICE void normalise(float4 (&x)[EACH], const float4* gains) {
    float scale = rsqrtf(sum_of_squares(x) / HIDDEN + NORM_EPS);
    FOR_OWN_QUADS {
        float4 gain = gains[at];
        x[i] = {x[i].x * scale * gain.x, x[i].y * scale * gain.y, x[i].z * scale * gain.z, x[i].w * scale * gain.w};
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel(JoinArgs args, u64* stamp) {
    launch_dependents();
    if (args.gain) FOR_OWN_QUADS prefetch(args.gain + at);
    await_inputs(stamp);
    float4* parts = args.parts + (u64)blockIdx.x * PARTS * QUADS;
    float4 x[EACH] = {}, side[EACH] = {};
    FOR_OWN_QUADS UNROLL for (int part = 0; part < PARTS; part++) x[i] = add_scaled(x[i], parts[part * QUADS + at], 1.f);
    if (args.side) {
        float share = 1.f;
        FOR_OWN_QUADS side[i] = args.side[blockIdx.x * QUADS + at];
        if (args.share) {
            float logit = 0.f;
            FOR_OWN_QUADS logit += dot(args.share[at], unpack_quad(((const uint2*)(args.normed + blockIdx.x * padded(HIDDEN)))[at]));
            share = sigmoid(block_reduce(logit, Sum(), 0.f));
        } else {
            normalise(side, args.side_gain), normalise(x, args.parts_gain);
        }
        FOR_OWN_QUADS x[i] = add_scaled(x[i], side[i], share);
    }
    if (args.gain) normalise(x, args.gain);
    FOR_OWN_QUADS UNROLL for (int part = 0; part < PARTS; part++) parts[part * QUADS + at] = part ? float4{} : x[i];
}
