// Prefill attention, for batch entries of several tokens. Each warp takes its own queries over all
// of their pages; the warps of a block read the same pages, through L1. Grid: (KV_HEADS, spans).

extern "C" __global__ void __launch_bounds__(32 * WARPS) kernel(AttentionArgs args, u64* stamp) {
    launch_dependents();
    int lane = threadIdx.x % 32;
    // The last spans have the most keys, so they start first.
    Span span = args.spans[gridDim.y - 1 - blockIdx.y];
    u32 kv_head = blockIdx.x, first = span.first_query + threadIdx.x / 32 * 16 * QUERY_TILES;
    await_inputs(stamp);
    if (first >= span.query_end) return;

    Keys keys(args, span, first, min(first + 16 * QUERY_TILES, span.query_end));
    WarpAttention attention;
    attention.begin(args, span, kv_head, first, lane);
    Page page = find_page(args, span, keys, 0, kv_head);
    for (int index = 0; index < keys.count; index++) {
        Page next = find_page(args, span, keys, min(index + 1, keys.count - 1), kv_head);
        attention.attend(page, args.window, lane);
        page = next;
    }

    UNROLL for (int tile = 0; tile < QUERY_TILES; tile++)
        UNROLL for (int half = 0; half < 2; half++) {
            u32 query = first + 16 * tile + 8 * half + lane / 4;
            float scale = normaliser(query_sink(args, kv_head, query), attention.peak[tile][half], attention.whole_total(tile, half));
            if (query >= span.query_end) continue;
            u32* output = (u32*)query_output(args, span, kv_head, query) + lane % 4;
            UNROLL for (int group = 0; group < DIM_GROUPS; group++)
                output[4 * group] = pack_f16(attention.sums[tile][group][2 * half] * scale, attention.sums[tile][group][2 * half + 1] * scale);
        }
}
