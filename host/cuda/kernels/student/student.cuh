// What a student's kernels share. Each reads `mixed`: for each token, MIXED_STRIDE floats that hold
// the layer's input projections one after another.

// One batch entry; a student has these instead of spans. Padding up to a graph's size has no
// tokens.
struct alignas(16) SeqInfo {
    u32 first_token, tokens;
    u32 cache_index;  // Of the first token.
    int pages[2];  // Where each pool's table would have its entry 0 in `lists`.
    int state_from;  // -1 at cache index 0.
    u32 state_to, unused;
};

constexpr int WIDTH = HEADS * HEAD_DIM;

// TPA's projections: the head and the dim factors of queries, of keys, then of values.
constexpr int QUERY_DIMS_AT = HEADS * QUERY_RANK;
constexpr int KEY_HEADS_AT = QUERY_DIMS_AT + QUERY_RANK * HEAD_DIM, KEY_DIMS_AT = KEY_HEADS_AT + HEADS * KEY_RANK;
constexpr int VALUE_HEADS_AT = KEY_DIMS_AT + KEY_RANK * HEAD_DIM, VALUE_DIMS_AT = VALUE_HEADS_AT + HEADS * VALUE_RANK;

// One layer's part of a page, in F16. A lane reads one entry's keys, and one pair of dims of
// values.
struct alignas(16) FactorPage {
    uint4 key_dims[KEY_RANK * HEAD_DIM / 8][PAGE_TOKENS];  // Rotary pairs are adjacent.
    u32 value_dims[PAGE_TOKENS][VALUE_RANK][HEAD_DIM / 2];
    f16 key_heads[HEADS * KEY_RANK][PAGE_TOKENS];
    f16 value_heads[HEADS * VALUE_RANK][PAGE_TOKENS];
};

struct TpaArgs {
    const TokenInfo* tokens;
    const SeqInfo* seqs;
    const u32* lists;
    const float* mixed;
    const float2* rotations;
    FactorPage* cache;
    const float* sinks;
    f16* output;
    u32 pool;
    u32 window;  // Huge in a full-attention layer.
    u32* clamps;
};

// KDA's projections: queries, keys and values, then the low-rank inputs of two gates, and
// strengths.
constexpr int FORGET_AT = 3 * WIDTH, GATE_AT = FORGET_AT + HEAD_DIM, STRENGTH_AT = GATE_AT + HEAD_DIM;

// One head's part of a state page: the state, in the order of `kda_scan.cu`'s registers, then the
// convolution's last inputs as [3][TAPS - 1][HEAD_DIM].
constexpr int HEAD_STATE_FLOATS = HEAD_DIM * (HEAD_DIM + 3 * (TAPS - 1));

// All that the delta rule and the norm after it need of one head of one token.
struct alignas(16) HeadStep {
    float query[HEAD_DIM], key[HEAD_DIM], value[HEAD_DIM], decay[HEAD_DIM], gate[HEAD_DIM];
    float strength, unused[3];
};

struct KdaArgs {
    const TokenInfo* tokens;
    const SeqInfo* seqs;
    const float* mixed;
    float* states;  // This layer's: [pages][HEADS][HEAD_STATE_FLOATS]
    HeadStep* steps;  // [tokens][HEADS]
    f16* output;
    const float* convolution;            // [TAPS][3 * WIDTH]
    const float *forget_out, *gate_out;  // [HEAD_DIM][WIDTH]
    const float *forget_bias, *rates, *gains;
    u32* clamps;
};

DEVICE float* head_state(const KdaArgs& args, u32 page, u32 head) {
    return args.states + ((u64)page * HEADS + head) * HEAD_STATE_FLOATS;
}

DEVICE float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }
DEVICE float widen(f16 bits) { return unpack_f16(bits).x; }
