// Merges what the blocks of `attention_decode.cu` left. For a few long sequences, one more kernel
// costs less than the fences by which those blocks would find the last of them.
// The grid is QUERIES deep.

extern "C" __global__ void __launch_bounds__(DIM_PAIRS) kernel(AttentionArgs args, u64* stamp) {
    launch_dependents();
    Span span = load_span(args, blockIdx.y);
    int query = blockIdx.z, pair = threadIdx.x;
    bool exists = span.first_query + query < span.query_end;
    int splits = exists ? count_splits(args, Keys(args, span, span.first_query, span.query_end)) : 0;
    float sink = query_sink(args, span.first_query + query);
    await_inputs(stamp);
    if (splits > 1) write_cell(args, span, query, pair, sink, merge_splits(own_partials(args, blockIdx.y) + query * PARTIAL, pair, splits));
}
