// What `gemv.cu` and `gemm.cu` share: which columns a block takes, and what becomes of a finished
// pair of rows. The matrix has TILES tiles of CHUNKS chunks for each expert.

#define ROUTING_NONE 0    // Every token, in order.
#define ROUTING_LISTED 1  // As `route.cu` sorted them.
#define ROUTING_SINGLE 2  // One token: block y finds that token's y-th expert by itself.
#define ROUTING_GROUPS 3  // Each of several matrices has `column_count` columns of its own.

#define EPILOGUE_STORE 0  // F32 rows of OUTPUT_STRIDE, times the routing weight.
#define EPILOGUE_QKV 1    // Rotates, then writes queries and the KV cache.
#define EPILOGUE_GLU 2    // F16 rows of activation(gate, up).
#define EPILOGUE_CAPPED 3  // As the first, under LOGIT_CAP.

struct MatmulArgs {
    const u8* weights;
    const float4* rows;  // For each pair of rows: two scales, then two biases.
    const f16* input;    // [columns][CHUNKS * CHUNK]
    void* output;
    const Item* items;
    const Assignment* assignments;
    const float* router_logits;
    const TokenInfo* tokens;
    const float2* rotations;  // [tokens][HEAD_DIM / 2]: cos and sin.
    f16* cache;               // This layer's pages.
    u32 column_count, pool;
    u32* clamps;
    const float2* addend;  // With ADDS, what LoRAs add: a row of `addend_stride` for each column.
    u64 addend_stride;
};

// A gate/up product learns its expert from its predecessor. The down product that follows can know
// its own early, because the gate/up product releases it only after that point.
constexpr bool LATE_EXPERT = ROUTING != ROUTING_NONE && EPILOGUE == EPILOGUE_GLU;

struct Work {
    Item item;
    float weight;  // ROUTING_SINGLE only.
};

// Starts the kernel. The weights may be read after this, the input only after `await_input`.
DEVICE Work begin_work(const MatmulArgs& args, u32 index, u32 columns, u64* stamp) {
    if (LATE_EXPERT) await_inputs(stamp);
    launch_dependents();
#if ROUTING == ROUTING_NONE
    return {{0, index * columns, min(args.column_count - index * columns, columns), 0}, 1.f};
#elif ROUTING == ROUTING_GROUPS
    u32 items = ceil_div(args.column_count, columns), group = index / items, first = index % items * columns;
    return {{group, group * args.column_count + first, min(args.column_count - first, columns), 0}, 1.f};
#elif ROUTING == ROUTING_LISTED
    uint4 item = __ldcg((const uint4*)args.items + index);
    return {{item.x, item.y, item.z, 0}, 1.f};
#else
    Choice choice = choose_experts(args.router_logits, threadIdx.x % 32);
    return {{__shfl_sync(ALL_LANES, choice.expert, index), index, 1, 0}, __shfl_sync(ALL_LANES, choice.weight, index)};
#endif
}

DEVICE void await_input(u64* stamp) {
    if (!LATE_EXPERT) await_inputs(stamp);
}

// Adds up the sums of COUNT warps, `stride` apart: first within each of GROUPS runs, then those.
template <int COUNT> DEVICE float4 add_partials(const float4* partial, int stride) {
    auto add = [](float4 a, float4 b) { return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w); };
    float4 sum, run;
    UNROLL for (int i = 0; i < COUNT; i++) {
        run = i % (COUNT / GROUPS) ? add(run, partial[i * stride]) : partial[i * stride];
        if ((i + 1) % (COUNT / GROUPS) == 0) sum = i < COUNT / GROUPS ? run : add(sum, run);
    }
    return sum;
}

DEVICE const u8* tile_weights(const MatmulArgs& args, u32 expert, u32 tile) {
    return args.weights + (u64)(expert * TILES + tile) * (CHUNKS * CHUNK_BYTES);
}

// The row of the input that a column reads, which in a gate/up product is its token.
DEVICE u32 column_token(const MatmulArgs& args, u32 column) {
    if (!LATE_EXPERT) return column;
    return ROUTING == ROUTING_LISTED ? __ldcg(&args.assignments[column].token) : 0;
}

DEVICE const f16* column_input(const MatmulArgs& args, u32 column) {
    return args.input + (u64)column_token(args, column) * (CHUNKS * CHUNK);
}

// What the epilogue reads about a column, kept apart so that it can be fetched early.
struct Target {
    u32 row;
    float weight;
    int entry;
    float2 rotation;
};

DEVICE Target find_target(const MatmulArgs& args, const Work& work, u32 column, u32 pair) {
    Target target = {column, work.weight, -1, {1.f, 0.f}};
    if (EPILOGUE == EPILOGUE_STORE && ROUTING == ROUTING_LISTED) {
        Assignment assignment = args.assignments[column];
        target.row = assignment.part;
        target.weight = assignment.weight;
    }
    if (EPILOGUE == EPILOGUE_QKV) {
        target.entry = args.tokens[column].entry[args.pool];
        target.rotation = args.rotations[column * (HEAD_DIM / 2) + (FIRST_PAIR + pair) % (HEAD_DIM / 2)];
    }
    return target;
}

// Takes the sums of rows 2 * pair and 2 * pair + 1. With SPLITS > 1 they cover one split's inputs,
// and the next kernel adds the splits up.
DEVICE void finish_pair(const MatmulArgs& args, const Target& target, u32 pair, float4 rows, float a, float b, u32 split) {
    a = a * rows.x + (split ? 0.f : rows.z);
    b = b * rows.y + (split ? 0.f : rows.w);
    if (ADDS && !split) {
        float2 more = args.addend[target.row * args.addend_stride + pair];
        a += more.x, b += more.y;
    }
    if (EPILOGUE == EPILOGUE_CAPPED) a = LOGIT_CAP * tanhf(a / LOGIT_CAP), b = LOGIT_CAP * tanhf(b / LOGIT_CAP);
#if EPILOGUE == EPILOGUE_STORE || EPILOGUE == EPILOGUE_CAPPED
    float2* row = (float2*)args.output + (u64)(target.row * SPLITS + split) * (OUTPUT_STRIDE / 2);
    row[pair] = make_float2(a * target.weight, b * target.weight);
#elif EPILOGUE == EPILOGUE_GLU
    f16 bits = gated(a, b);
    ((f16*)args.output)[(u64)target.row * OUTPUT_STRIDE + pair] = bits;
    if (is_clamped(bits)) checked(args.clamps, bits, column_token(args, target.row));
#else
    u32 head = (FIRST_PAIR + pair) / (HEAD_DIM / 2), dim = (FIRST_PAIR + pair) % (HEAD_DIM / 2) * 2;
    u32 bits = checked(args.clamps, head < HEADS + KV_HEADS ? rotate(a, b, target.rotation) : pack_finite(a, b), target.row);
    if (head < HEADS)
        ((u32*)args.output)[target.row * (HEADS * HEAD_DIM / 2) + FIRST_PAIR + pair] = bits;
    else if (target.entry >= 0)
        store_kv_pair(args.cache, target.entry, head - HEADS, dim, bits);
#endif
}
