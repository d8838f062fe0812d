// Prefill attention, for batch entries of several tokens. Each warp takes its own queries over all
// of their pages; the warps of a block read the same pages, through L1.

extern "C" __global__ void __launch_bounds__(32 * WARPS) kernel(AttentionArgs args, u64* stamp) {
    launch_dependents();
    int lane = threadIdx.x % 32;
    // The last spans have the most keys, so they start first.
    Span span = load_span(args, gridDim.y - 1 - blockIdx.y);
    u32 first = span.first_query + threadIdx.x / 32 * 16 * QUERY_TILES;
    await_inputs(stamp);
    if (first >= span.query_end) return;

    Keys keys(args, span, first, min(first + 16 * QUERY_TILES, span.query_end));
    WarpAttention attention;
    attention.begin(args, span, first, lane);
    Page page = find_page(args, span, keys, 0);
    for (int index = 0; index < keys.count; index++) {
        Page next = find_page(args, span, keys, min(index + 1, keys.count - 1));
        attention.attend(args, page, lane);
        page = next;
    }

    UNROLL for (int tile = 0; tile < QUERY_TILES; tile++)
        UNROLL for (int half = 0; half < 2; half++) {
            u32 query = first + 16 * tile + 8 * half + lane / 4;
            float scale = normaliser(query_sink(args, query), attention.peak[tile][half], attention.whole_total(tile, half));
            if (query >= span.query_end) continue;
            UNROLL for (int group = 0; group < DIM_GROUPS; group++)
                write_output(args, span, query, 8 * group + lane % 4 * 2, attention.sums[tile][group][2 * half] * scale, attention.sums[tile][group][2 * half + 1] * scale);
        }
}
