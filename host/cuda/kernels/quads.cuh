// A row of HIDDEN floats, four at a time. In a block of THREADS, each thread holds EACH such quads.

constexpr int QUADS = HIDDEN / 4, EACH = ceil_div(QUADS, THREADS);

#define FOR_OWN_QUADS UNROLL for (int i = 0, at = threadIdx.x; i < EACH; i++, at += THREADS) if (at < QUADS)

DEVICE float4 add_scaled(float4 a, float4 b, float scale) {
    return {a.x + b.x * scale, a.y + b.y * scale, a.z + b.z * scale, a.w + b.w * scale};
}
DEVICE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
DEVICE float4 unpack_quad(uint2 bits) {
    float2 low = unpack_f16(bits.x), high = unpack_f16(bits.y);
    return {low.x, low.y, high.x, high.y};
}

DEVICE float sum_of_squares(const float4 (&x)[EACH]) {
    float sum = 0.f;
    UNROLL for (int i = 0; i < EACH; i++) sum += dot(x[i], x[i]);
    return block_reduce(sum, Sum(), 0.f);
}
