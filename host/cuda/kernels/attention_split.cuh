// Merges the partial results of decode attention, whose pages are split among warps and blocks.

constexpr int QUERIES = 8 * USED_HALVES, DIM_PAIRS = SLICE_DIM / 2;
constexpr int PARTIAL = DIM_PAIRS + 1;  // For each query: pairs of sums, then its peak and total.

struct Merged {
    float2 sums;
    float peak, total;
};

// Joins `count` partial results, `stride` apart, for one query and pair of dims.
template <int MOST> DEVICE Merged merge(const float2* partial, int pair, int count, int stride) {
    float2 sums[MOST], softmax[MOST];
    Merged merged = {{0.f, 0.f}, NO_SCORE, 0.f};
    UNROLL for (int i = 0; i < MOST; i++) {
        const float2* own = partial + min(i, count - 1) * stride;
        sums[i] = own[pair], softmax[i] = own[DIM_PAIRS];
    }
    UNROLL for (int i = 0; i < MOST; i++) merged.peak = fmaxf(merged.peak, softmax[i].x);
    UNROLL for (int i = 0; i < MOST; i++) {
        float share = i < count ? fast_exp2(softmax[i].x - merged.peak) : 0.f;
        merged.sums.x += sums[i].x * share, merged.sums.y += sums[i].y * share;
        merged.total += softmax[i].y * share;
    }
    return merged;
}

// Adds one more split's result to those of the splits before it.
DEVICE Merged fold(const Merged& a, const Merged& b) {
    float peak = fmaxf(a.peak, b.peak), of_a = fast_exp2(a.peak - peak), of_b = fast_exp2(b.peak - peak);
    return {{a.sums.x * of_a + b.sums.x * of_b, a.sums.y * of_a + b.sums.y * of_b}, peak, a.total * of_a + b.total * of_b};
}

// Joins the splits' results. Under DETERMINISTIC they are folded in order, as a block that takes
// every split must do it.
DEVICE Merged merge_splits(const float2* partial, int pair, int count) {
    if (!DETERMINISTIC) return merge<SPLITS>(partial, pair, count, QUERIES * PARTIAL);
    Merged all[SPLITS];
    UNROLL for (int i = 0; i < SPLITS; i++) {
        const float2* own = partial + min(i, count - 1) * QUERIES * PARTIAL;
        all[i] = {own[pair], own[DIM_PAIRS].x, own[DIM_PAIRS].y};
    }
    UNROLL for (int i = 1; i < SPLITS; i++) if (i < count) all[0] = fold(all[0], all[i]);
    return all[0];
}

// The blocks that share a sequence's pages.
DEVICE int count_splits(const AttentionArgs& args, const Keys& keys) { return min(ceil_div(keys.count, args.pages_per_split), SPLITS); }

DEVICE u32 own_unit(u32 span) { return span * (KV_HEADS * SLICES) + blockIdx.x; }

// [SPLITS][QUERIES][PARTIAL]
DEVICE float2* own_partials(const AttentionArgs& args, u32 span) { return (float2*)args.partials + (u64)own_unit(span) * SPLITS * QUERIES * PARTIAL; }

DEVICE void write_cell(const AttentionArgs& args, const Span& span, int query, int pair, float sink, const Merged& merged) {
    float scale = normaliser(sink, merged.peak, merged.total);
    write_output(args, span, span.first_query + query, 2 * pair, merged.sums.x * scale, merged.sums.y * scale);
}
