// Decode attention, for spans of one token. The pages are split among the warps of up to
// SPLITS blocks, and the last block to finish merges the results, unless MERGED_LATER leaves that
// to `attention_merge.cu`. The grid, which is SPLITS deep, is fixed; a short sequence leaves
// most of its splits idle. With IN_TURN the grid is one deep, and a block takes every split.
//
// A block is TEAMS teams of WARPS warps, each with another span of the same token. They read the same
// pages, and so share them through L1.

constexpr int THREADS = 32 * WARPS;  // Of a team.
// Eight narrow heads fit in 128 registers, and any more would leave room for a quarter fewer warps.
constexpr int LAUNCH_BOUND = HEAD_DIM <= 64 && USED_HALVES == 1 && !FACTORED ? 512 : TEAMS * THREADS;

extern "C" __global__ void __launch_bounds__(LAUNCH_BOUND) kernel(AttentionArgs args, u64* stamp) {
    extern __shared__ float2 of_teams[];  // [TEAMS][WARPS][QUERIES][PARTIAL]; with IN_TURN, then each cell's `Merged`.
    __shared__ float all_sinks[TEAMS][QUERIES];
    __shared__ bool is_last;
    launch_dependents();
    int team = TEAMS > 1 ? threadIdx.x / THREADS : 0, thread = threadIdx.x - team * THREADS;
    int lane = thread % 32, warp = thread / 32, split = blockIdx.z;
    float2* of_warps = of_teams + team * (WARPS * QUERIES * PARTIAL);
    float* sinks = all_sinks[team];
    Span span = load_span(args, blockIdx.y * TEAMS + team);
    if (span.query_end == span.first_query) return;  // Padding.
    Keys keys(args, span, span.first_query, span.query_end);
    int splits = count_splits(args, keys);
    if (split >= splits) return;

    // Each block gets as many pages as the next. DETERMINISTIC keeps the order that `later` follows.
    int index = DETERMINISTIC ? split * WARPS + warp : warp * splits + split, stride = splits * WARPS;
    Page page = find_page(args, span, keys, min(index, keys.count - 1));
    // L2 is coherent, so a page can be fetched there before its newest entry is written.
    auto prefetch_page = [&](const Page& wanted) {
        for (int at = lane * 64; at < HEAD_PAGE; at += 32 * 64) prefetch(wanted.data(args) + at);
    };
    if (index < keys.count) prefetch_page(page);
    if (SECOND_EARLY && index + stride < keys.count) prefetch_page(find_page(args, span, keys, index + stride));
    if (thread < QUERIES) sinks[thread] = query_sink(args, span.first_query + thread);
    await_inputs(stamp);

    int cells = min(span.query_end - span.first_query, QUERIES) * DIM_PAIRS;
    float2* of_splits = own_partials(args, blockIdx.y * TEAMS + team);
    Merged* folded = (Merged*)(of_warps + WARPS * QUERIES * PARTIAL);
    for (;;) {
        bool goes_on = IN_TURN && split + 1 < splits;
        int later = (split + 1) * WARPS + warp;
        Page first_of_next = goes_on ? find_page(args, span, keys, min(later, keys.count - 1)) : page;
        if (goes_on) prefetch_page(first_of_next);
        WarpAttention attention;
        attention.begin(args, span, span.first_query, lane);
        for (; index < keys.count; index += stride) {
            Page next = find_page(args, span, keys, min(index + stride, keys.count - 1));
            // Factors are loaded a rank at a time, which alone would leave too little in flight.
            if (STREAMS && span.first_query == 0 && lane == 0) prefetch_range((const u8*)page.data(args), HEAD_PAGE * 2);
            attention.attend(args, page, lane);
            page = next;
        }
        UNROLL for (int half = 0; half < USED_HALVES; half++) {
            float2* own = of_warps + (warp * QUERIES + 8 * half + lane / 4) * PARTIAL;
            UNROLL for (int group = 0; group < DIM_GROUPS; group++)
                own[4 * group + lane % 4] = {attention.sums[0][group][2 * half], attention.sums[0][group][2 * half + 1]};
            float total = attention.whole_total(0, half);
            if (lane % 4 == 0) own[DIM_PAIRS] = {attention.peak[0][half], total};
        }
        __syncthreads();

        for (int cell = thread; cell < cells; cell += THREADS) {
            int query = cell / DIM_PAIRS, pair = cell % DIM_PAIRS;
            Merged merged = merge<WARPS>(of_warps + query * PARTIAL, pair, WARPS, QUERIES * PARTIAL);
            if (IN_TURN && split > 0) merged = fold(folded[cell], merged);
            if (goes_on) {
                folded[cell] = merged;
            } else if (IN_TURN || splits == 1) {
                write_cell(args, span, query, pair, sinks[query], merged);
            } else {
                float2* own = of_splits + (split * QUERIES + query) * PARTIAL;
                own[pair] = merged.sums;
                if (pair == 0) own[DIM_PAIRS] = {merged.peak, merged.total};
            }
        }
        if (!goes_on) break;
        __syncthreads();
        split++, index = later, page = first_of_next;
    }
    if (IN_TURN || splits == 1 || MERGED_LATER) return;

    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicInc(args.finished + own_unit(blockIdx.y), splits - 1) == splits - 1;
        __threadfence();
    }
    __syncthreads();
    if (!is_last) return;
    for (int cell = thread; cell < cells; cell += THREADS) {
        int query = cell / DIM_PAIRS, pair = cell % DIM_PAIRS;
        write_cell(args, span, query, pair, sinks[query], merge_splits(of_splits + query * PARTIAL, pair, splits));
    }
}
