// Copies one page, within its pool or to or from host memory, and rotates its keys. Its entries'
// biases go with it. A layer's share is cut into parts of PIECES 16-byte pieces, the first
// KEY_PIECES of them keys. Grid: (parts, the pool's layers).

struct PageRef {
    f16* first_layer;
    u64 layer_stride;
    float* first_biases;
    u64 bias_stride;
};

struct MoveArgs {
    PageRef from, to;
    const float* frequencies;
    int shift;
    u32 unused;
};

extern "C" __global__ void __launch_bounds__(256) kernel(MoveArgs args, u64*) {
    auto head = [](const PageRef& page) { return (uint4*)(page.first_layer + blockIdx.y * page.layer_stride + blockIdx.x * (PIECES * 8)); };
    for (int piece = threadIdx.x; piece < PIECES; piece += blockDim.x) {
        uint4 bits = head(args.from)[piece];
        if (args.shift && piece < KEY_PIECES) {
            // The inverse of `key_index`, in pairs.
            int pair = piece / (4 * PAGE_TOKENS) * 16 % (HEAD_DIM / 2) + piece % 4 * 4;
            auto rotate_pair = [&](u32& word, int offset) {
                float2 key = unpack_f16(word), rotation;
                sincosf((float)args.shift * args.frequencies[pair + offset], &rotation.y, &rotation.x);
                word = rotate(key.x, key.y, rotation);
            };
            rotate_pair(bits.x, 0), rotate_pair(bits.y, 1), rotate_pair(bits.z, 2), rotate_pair(bits.w, 3);
        }
        head(args.to)[piece] = bits;
    }
    if (blockIdx.x == 0 && threadIdx.x < PAGE_TOKENS)
        args.to.first_biases[blockIdx.y * args.to.bias_stride + threadIdx.x] = args.from.first_biases[blockIdx.y * args.from.bias_stride + threadIdx.x];
}
