// What the kernels of a recurrent layer share. It has STATE_HEADS heads of DIM. With LOW_RANK it is a
// student's KDA, whose heads decay dim by dim; otherwise it is a gated delta layer.

// One batch entry. Padding up to a graph's size has no tokens.
struct alignas(16) SeqInfo {
    u32 first_token, tokens;
    int state_from;  // -1 at cache index 0.
    u32 state_to;
};

constexpr int WIDTH = STATE_HEADS * DIM;

// One head's part of a state page: the state, in the order of `state_index`, then the convolution's
// last inputs as [3][TAPS - 1][DIM].
constexpr int HEAD_STATE_FLOATS = DIM * (DIM + 3 * (TAPS - 1));
DEVICE int state_index(int key_dim, int value_dim) { return (key_dim / 16 * DIM + value_dim) * 16 + key_dim % 16; }

// All that the delta rule and the norm after it need of one head of one token.
struct alignas(16) HeadStep {
    float query[DIM], key[DIM], value[DIM], decay[DIM], gate[DIM];
    float strength, unused[3];
};
constexpr int STEP_QUADS = sizeof(HeadStep) / 16;

// What `chunk.cu` puts in a HeadStep's place. With S for the state at the chunk's start, the token
// writes `value + erase S`, and reads `query S` plus its `overlaps` with the chunk's writes.
constexpr int CHUNK_TOKENS = 16;
struct alignas(16) ChunkStep {
    f16 query[DIM], erase[DIM];
    union {
        u32 key_pairs[DIM];  // In an even token: its key and the next, decayed to the chunk's end.
        float decay[DIM];    // In token 1: over the whole chunk.
    };
    float value[DIM];
    f16 overlaps[2 * DIM];  // CHUNK_TOKENS are used.
    float gate[DIM], unused[4];
};
static_assert(sizeof(ChunkStep) == sizeof(HeadStep));

struct RecurrentArgs {
    const TokenInfo* tokens;
    const SeqInfo* seqs;
    const float* mixed;  // [tokens][MIXED_STRIDE]: the input projections, one after another.
    float* states;       // This layer's: [pages][STATE_HEADS][HEAD_STATE_FLOATS]
    HeadStep* steps;     // [tokens][STATE_HEADS]
    f16* output;
    const float* convolution;            // [TAPS][3 * WIDTH]
    const float *forget_out, *gate_out;  // [DIM][WIDTH], with LOW_RANK.
    const float *forget_bias, *rates, *gains;
    u32* clamps;
    u32 token_count;
    u32 least_chunked;  // Shorter batch entries go token by token.
};

// How many of a batch entry's first tokens go in chunks.
DEVICE u32 chunked_tokens(const RecurrentArgs& args, const SeqInfo& seq) {
    return seq.tokens < args.least_chunked ? 0 : seq.tokens / CHUNK_TOKENS * CHUNK_TOKENS;
}

DEVICE float* head_state(const RecurrentArgs& args, u32 page, u32 head) {
    return args.states + ((u64)page * STATE_HEADS + head) * HEAD_STATE_FLOATS;
}

DEVICE HeadStep* head_step(const RecurrentArgs& args, u32 token, u32 head) { return args.steps + (u64)token * STATE_HEADS + head; }

// Has the block start copying one head's steps to shared memory.
DEVICE void fetch_steps(const RecurrentArgs& args, void* to, u32 first, u32 count, u32 head) {
    for (int at = threadIdx.x; at < count * STEP_QUADS; at += blockDim.x)
        copy_async(shared_address(to) + at * 16, (const float4*)head_step(args, first + at / STEP_QUADS, head) + at % STEP_QUADS);
    commit_copies();
}

DEVICE void write_read(const RecurrentArgs& args, u32 token, u32 head, u32 dim, float value) {
    args.output[(u64)token * padded(WIDTH) + head * DIM + dim] = checked(args.clamps, pack_f16(value, 0.f), token);
}
