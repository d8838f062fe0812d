// Does the work of EPILOGUE_QKV for tensor product attention: joins the factors of a token's queries,
// and caches those of its keys and values, each divided by its rank. RoPE is linear, so it turns a
// joined query and a key's dim factors. Grid: (tokens, blocks that share the queries).

// The projections: the head and the dim factors of queries, of keys, then of values.
constexpr int QUERY_DIMS_AT = HEADS * QUERY_RANK;
constexpr int KEY_HEADS_AT = QUERY_DIMS_AT + QUERY_RANK * HEAD_DIM, KEY_DIMS_AT = KEY_HEADS_AT + HEADS * KEY_RANK;
constexpr int VALUE_HEADS_AT = KEY_DIMS_AT + KEY_RANK * HEAD_DIM, VALUE_DIMS_AT = VALUE_HEADS_AT + HEADS * VALUE_RANK;
constexpr int HALF = HEAD_DIM / 2;

struct TpaArgs {
    const TokenInfo* tokens;
    const float* mixed;  // [tokens][MIXED_STRIDE]
    const float2* rotations;
    u32* queries;
    f16* cache;
    u32* clamps;
    u64 pool;
};

extern "C" __global__ void __launch_bounds__(256) kernel(TpaArgs args, u64* stamp) {
    launch_dependents();
    u32 token = blockIdx.x, first = blockIdx.y * blockDim.x + threadIdx.x, threads = gridDim.y * blockDim.x;
    int pool_entry = args.tokens[token].entry[args.pool];
    await_inputs(stamp);
    const float* mixed = args.mixed + (u64)token * MIXED_STRIDE;
    const float2* rotations = args.rotations + token * HALF;
    auto narrowed = [&](float value) { return checked(args.clamps, pack_finite(value, 0.f), token); };

    for (int at = first; at < HEADS * HALF; at += threads) {
        float x = 0.f, y = 0.f;
        UNROLL for (int rank = 0; rank < QUERY_RANK; rank++) {
            const float* dims = mixed + QUERY_DIMS_AT + rank * HEAD_DIM + at % HALF;
            float weight = mixed[at / HALF * QUERY_RANK + rank];
            x += weight * dims[0], y += weight * dims[HALF];
        }
        args.queries[token * (HEADS * HALF) + at] = checked(args.clamps, rotate(x / QUERY_RANK, y / QUERY_RANK, rotations[at % HALF]), token);
    }
    if (pool_entry < 0) return;
    f16* page = args.cache + (u64)(pool_entry / PAGE_TOKENS) * HEAD_PAGE;
    int entry = pool_entry % PAGE_TOKENS;
    for (int at = first; at < KEY_RANK * HALF; at += threads) {
        const float* dims = mixed + KEY_DIMS_AT + at / HALF * HEAD_DIM + at % HALF;
        *(u32*)(page + key_index(entry, 2 * at)) = checked(args.clamps, rotate(dims[0], dims[HALF], rotations[at % HALF]), token);
    }
    for (int at = first; at < VALUE_RANK * HEAD_DIM; at += threads) page[value_index(entry, at)] = narrowed(mixed[VALUE_DIMS_AT + at]);
    for (int at = first; at < HEADS * KEY_RANK; at += threads)
        page[factor_index(entry, at % KEY_RANK, at / KEY_RANK)] = narrowed(mixed[KEY_HEADS_AT + at] / KEY_RANK);
    for (int at = first; at < HEADS * VALUE_RANK; at += threads)
        page[factor_index(entry, KEY_RANK + at % VALUE_RANK, at / VALUE_RANK)] = narrowed(mixed[VALUE_HEADS_AT + at] / VALUE_RANK);
}
