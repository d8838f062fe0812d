// Attention of 16 * QUERY_TILES queries over pages, by one warp, with a running softmax in base 2.
// A query is one (token, head) among the GROUP heads that share a KV head. The sums of a head
// wider than 128 would not fit in registers, so each of SLICES blocks takes some of its value dims.
// Every grid begins with (KV_HEADS * SLICES, spans), unless a block takes several spans.

constexpr int GROUP = HEADS / KV_HEADS;
#define SCORE_SCALE __uint_as_float(SCORE_SCALE_BITS)
constexpr int SLICE_DIM = HEAD_DIM > 128 ? 128 : HEAD_DIM, SLICES = HEAD_DIM / SLICE_DIM;
constexpr int DIM_PIECES = HEAD_DIM / 32, DIM_GROUPS = SLICE_DIM / 8;
// Whether a page is loaded into registers at once.
constexpr bool HOLDS_PAGE = SLICES == 1 && !FACTORED;
// Finite, so that a query that has seen nothing yet never computes infinity minus infinity.
constexpr float NO_SCORE = -1e30f;

// The queries that one block, or one team of it, takes from one batch entry.
struct alignas(16) Span {
    u32 first_token;  // The batch entry's first token, within the step.
    u32 first_query, query_end;
    u32 cache_index;  // Of that token.
    int pages[2];  // Where each pool's table would have its entry 0 in `lists`.
    u32 virtual_first, virtual_count;  // Where its `VirtualPages` are in `lists`, if it has any.
};

struct VirtualPage {
    u32 page, entries;
};

// Followed by the pages: the recalled ones, then the synthesised.
struct VirtualPages {
    u32 recall_layers[4], synthesis_layers[4];
    u32 recalled;
};

DEVICE bool has_layer(const u32* layers, u32 layer) { return layers[layer / 32] >> layer % 32 & 1; }

struct AttentionArgs {
    const Span* spans;
    const u32* lists;    // Page tables and virtual pages.
    const f16* queries;  // [tokens][HEADS][HEAD_DIM]
    const f16* cache;
    const float* biases;  // For each entry of `cache`; only synthesised ones have theirs set.
    const float* sinks;
    const float* gates;  // With GATED: for each token, [HEADS][HEAD_DIM] in a row of MIXED_STRIDE.
    f16* output;
    float* partials;
    u32* finished;
    u32 layer, pool;
    u32 window;  // Huge in a full-attention layer.
    u32 pages_per_split;
};

// Spans count SPAN_GROUP queries to a token, which is the most that any layer has.
DEVICE Span load_span(const AttentionArgs& args, u32 index) {
    Span span = args.spans[index];
    if (GROUP != SPAN_GROUP) span.first_query = span.first_query * GROUP / SPAN_GROUP, span.query_end = span.query_end * GROUP / SPAN_GROUP;
    return span;
}

DEVICE u32 own_kv_head() { return blockIdx.x / SLICES; }
DEVICE u32 first_value_dim() { return blockIdx.x % SLICES * SLICE_DIM; }

// The pages that some queries read: the virtual ones, then their own.
struct Keys {
    u32 first_virtual = 0;  // In `lists`.
    int recalled = 0, virtual_count = 0, first_page, count;

    DEVICE Keys(const AttentionArgs& args, const Span& span, u32 first_query, u32 query_end) {
        if (args.pool == 0 && span.virtual_count) {
            const VirtualPages& all = *(const VirtualPages*)(args.lists + span.virtual_first);
            recalled = has_layer(all.recall_layers, args.layer) ? all.recalled : 0;
            virtual_count = recalled + (has_layer(all.synthesis_layers, args.layer) ? span.virtual_count - all.recalled : 0);
            first_virtual = span.virtual_first + (sizeof(all) + (all.recalled - recalled) * sizeof(VirtualPage)) / 4;
        }
        first_page = max((int)(span.cache_index + first_query / GROUP + 1) - (int)args.window, 0) / PAGE_TOKENS;
        count = virtual_count + (span.cache_index + (query_end - 1) / GROUP) / PAGE_TOKENS + 1 - first_page;
    }
};

// It holds no pointers, since two pages are in registers at a time.
struct Page {
    static constexpr int RECALLED = -1, SYNTHESISED = -2;
    u32 id;
    int cache_index;  // Of its first entry, or for a virtual page its kind.
    u32 entries;      // Of a virtual page: those that are shown.

    DEVICE const f16* data(const AttentionArgs& args) const { return args.cache + (u64)(id * KV_HEADS + own_kv_head()) * HEAD_PAGE; }
};

DEVICE Page find_page(const AttentionArgs& args, const Span& span, const Keys& keys, int index) {
    if (index < keys.virtual_count) {
        const VirtualPage* own = (const VirtualPage*)(args.lists + keys.first_virtual) + index;
        return {own->page, index < keys.recalled ? Page::RECALLED : Page::SYNTHESISED, own->entries};
    }
    int number = keys.first_page + index - keys.virtual_count;
    return {args.lists[(args.pool ? span.pages[1] : span.pages[0]) + number], number * PAGE_TOKENS, 0};
}

DEVICE u32 query_head(u32 query) { return own_kv_head() * GROUP + query % GROUP; }

// Writes dims `dim` and `dim + 1` of the block's slice of a query's output.
DEVICE void write_output(const AttentionArgs& args, const Span& span, u32 query, int dim, float a, float b) {
    u32 token = span.first_token + query / GROUP, first = query_head(query) * HEAD_DIM + first_value_dim();
    if (GATED) {
        float2 gate = *(const float2*)(args.gates + (u64)token * MIXED_STRIDE + first + dim);
        a *= sigmoid(gate.x), b *= sigmoid(gate.y);
    }
    *(u32*)(args.output + token * padded(HEADS * HEAD_DIM) + first + dim) = pack_f16(a, b);
}

// What turns a query's sums into its output. The sink joins the denominator here, exactly once.
DEVICE float normaliser(float sink, float peak, float total) { return 1.f / (total + fast_exp2(sink - peak)); }

DEVICE float query_sink(const AttentionArgs& args, u32 query) {
    return args.sinks ? args.sinks[query_head(query)] * LOG2_E : NEG_INF;
}

// A lane holds queries 16 * tile + 8 * half + lane / 4, and of the results dims 8 * group + 2 *
// (lane % 4) and the next.
struct WarpAttention {
    u32 q[QUERY_TILES][2 * DIM_PIECES][4];
    int cache_index[QUERY_TILES][2], head[QUERY_TILES][2];
    float peak[QUERY_TILES][2], total[QUERY_TILES][2];
    float sums[QUERY_TILES][DIM_GROUPS][4];

    // Queries past the span's end repeat its last one.
    DEVICE void begin(const AttentionArgs& args, const Span& span, u32 first_query, int lane) {
        UNROLL for (int tile = 0; tile < QUERY_TILES; tile++)
            UNROLL for (int half = 0; half < 2; half++) {
                u32 query = min(first_query + 16 * tile + 8 * half + lane / 4, span.query_end - 1);
                cache_index[tile][half] = span.cache_index + query / GROUP, head[tile][half] = query_head(query);
                peak[tile][half] = NO_SCORE;
                total[tile][half] = 0.f;
                // Dims are taken in the order in which 16-byte loads deliver them, for keys too.
                const f16* row = args.queries + ((span.first_token + query / GROUP) * HEADS + query_head(query)) * HEAD_DIM;
                UNROLL for (int piece = 0; piece < DIM_PIECES; piece++) {
                    uint4 dims = half < USED_HALVES ? ((const uint4*)row)[4 * piece + lane % 4] : uint4{};
                    q[tile][2 * piece][half] = dims.x, q[tile][2 * piece][half + 2] = dims.y;
                    q[tile][2 * piece + 1][half] = dims.z, q[tile][2 * piece + 1][half + 2] = dims.w;
                }
                UNROLL for (int group = 0; group < DIM_GROUPS; group++) sums[tile][group][2 * half] = sums[tile][group][2 * half + 1] = 0.f;
            }
    }

    // Bit i: whether a query at `at` sees entry i. Real entries must be neither in its future nor
    // behind its window. Virtual ones have no cache index, and are shown to the whole batch entry.
    static DEVICE u32 visible(const Page& page, int at, int window) {
        if (page.cache_index < 0) return page.entries;
        auto first_bits = [](int count) { return __funnelshift_lc(ALL_LANES, 0, max(count, 0)); };
        return first_bits(at - page.cache_index + 1) & ~first_bits(at - page.cache_index + 1 - window);
    }

    // A rank's head factors for one of the lane's queries, in the order of its scores.
    DEVICE void load_factors(u32 (&pairs)[4], const f16* data, int rank, int tile, int half, int lane) const {
        uint4 bits = ((const uint4*)(data + factor_index(0, rank, head[tile][half])))[lane % 4];
        pairs[0] = bits.x, pairs[1] = bits.y, pairs[2] = bits.z, pairs[3] = bits.w;
    }

    DEVICE void attend(const AttentionArgs& args, const Page& page, int lane) {
        const f16* data = page.data(args);
        const uint4* stored_keys = (const uint4*)data + lane;
        const uint4* stored_values = (const uint4*)(data + value_index(0, first_value_dim())) + lane;
        bool is_biased = page.cache_index == Page::SYNTHESISED;
        float bias = is_biased ? args.biases[page.id * PAGE_TOKENS + lane] : 0.f;
        uint4 keys[4 * DIM_PIECES], values[DIM_GROUPS];
        if (HOLDS_PAGE) {
            UNROLL for (int i = 0; i < 4 * DIM_PIECES; i++) keys[i] = stored_keys[32 * i];
            UNROLL for (int i = 0; i < DIM_GROUPS; i++) values[i] = stored_values[32 * i];
        }

        UNROLL for (int tile = 0; tile < QUERY_TILES; tile++) {
            float scores[4][4] = {};  // [eight entries][as `mma` lays them out]
            UNROLL for (int rank = 0; rank < KEY_RANK; rank++) {
                float of_rank[4][4] = {};
                UNROLL for (int piece = 0; piece < DIM_PIECES; piece++)
                    UNROLL for (int eighth = 0; eighth < 4; eighth++) {
                        uint4 key = HOLDS_PAGE ? keys[4 * piece + eighth] : stored_keys[32 * (4 * (rank * DIM_PIECES + piece) + eighth)];
                        float* own = FACTORED ? of_rank[eighth] : scores[eighth];
                        mma(own, q[tile][2 * piece], key.x, key.y);
                        mma(own, q[tile][2 * piece + 1], key.z, key.w);
                    }
                UNROLL for (int half = 0; FACTORED && half < USED_HALVES; half++) {
                    u32 pairs[4];
                    load_factors(pairs, data, rank, tile, half, lane);
                    UNROLL for (int eighth = 0; eighth < 4; eighth++) {
                        float2 factors = unpack_f16(pairs[eighth]);
                        scores[eighth][2 * half] += of_rank[eighth][2 * half] * factors.x;
                        scores[eighth][2 * half + 1] += of_rank[eighth][2 * half + 1] * factors.y;
                    }
                }
            }
            if (is_biased)
                UNROLL for (int i = 0; i < 8; i++) {
                    float own = __shfl_sync(ALL_LANES, bias, i / 2 * 8 + lane % 4 * 2 + i % 2);
                    UNROLL for (int half = 0; half < USED_HALVES; half++) scores[i / 2][2 * half + i % 2] += own * (1.f / SCORE_SCALE);
                }
            u32 weights[2][4] = {};
            UNROLL for (int half = 0; half < USED_HALVES; half++) {
                u32 seen = visible(page, cache_index[tile][half], args.window);
                if (seen != ALL_LANES) {
                    seen >>= lane % 4 * 2;
                    UNROLL for (int i = 0; i < 8; i++)
                        if (!(seen >> (i / 2 * 8 + i % 2) & 1)) scores[i / 2][2 * half + i % 2] = NEG_INF;
                }
                float best = NEG_INF;
                UNROLL for (int i = 0; i < 8; i++) best = fmaxf(best, scores[i / 2][2 * half + i % 2]);
                best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 1));
                best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 2));
                best = fmaxf(peak[tile][half], best * (SCORE_SCALE * LOG2_E));
                float rescale = fast_exp2(peak[tile][half] - best);
                peak[tile][half] = best;
                total[tile][half] *= rescale;
                UNROLL for (int eighth = 0; eighth < 4; eighth++) {
                    float a = fast_exp2(scores[eighth][2 * half] * (SCORE_SCALE * LOG2_E) - best);
                    float b = fast_exp2(scores[eighth][2 * half + 1] * (SCORE_SCALE * LOG2_E) - best);
                    total[tile][half] += a + b;
                    weights[eighth / 2][eighth % 2 * 2 + half] = pack_f16(a, b);
                }
                UNROLL for (int group = 0; group < DIM_GROUPS; group++) sums[tile][group][2 * half] *= rescale, sums[tile][group][2 * half + 1] *= rescale;
            }
            UNROLL for (int rank = 0; rank < VALUE_RANK; rank++) {
                u32 of_rank[2][4] = {};
                UNROLL for (int half = 0; FACTORED && half < USED_HALVES; half++) {
                    u32 pairs[4];
                    load_factors(pairs, data, KEY_RANK + rank, tile, half, lane);
                    UNROLL for (int eighth = 0; eighth < 4; eighth++)
                        of_rank[eighth / 2][eighth % 2 * 2 + half] = mul_f16(weights[eighth / 2][eighth % 2 * 2 + half], pairs[eighth]);
                }
                UNROLL for (int group = 0; group < DIM_GROUPS; group++) {
                    uint4 value = HOLDS_PAGE ? values[group] : stored_values[32 * (rank * DIM_GROUPS + group)];
                    // Zeros need no registers between pages.
                    if (USED_HALVES == 1) sums[tile][group][2] = sums[tile][group][3] = 0.f;
                    mma(sums[tile][group], FACTORED ? of_rank[0] : weights[0], value.x, value.y);
                    mma(sums[tile][group], FACTORED ? of_rank[1] : weights[1], value.z, value.w);
                }
            }
        }
    }

    // The denominator, which until now is spread over four lanes.
    DEVICE float whole_total(int tile, int half) const { return quad_sum(total[tile][half]); }
};
