// Works out what each token's LoRA adds to one product. `lora_in.cu` takes the input down to the
// ranks, and `lora_out.cu` takes those to the rows. The product's epilogue adds the result.

// One LoRA's update of a product. A product can fuse several matrices, each with `rank` of the
// `stacked` rows of `a`.
struct Update {
    const float* a;          // [stacked][inputs]
    const float* b;          // [rank][rows]
    const u32* first_ranks;  // [rows]: where the row's matrix begins in `a`.
    u32 rank, stacked;
};

struct LoraArgs {
    const Update* const* loras;  // For each token, its LoRA's updates; null if it has none.
    const f16* input;            // [tokens][inputs]
    float* ranks;                // [tokens][MAX_STACKED]
    float* addend;               // [tokens][rows]
    u32 update, inputs;
    u32 rows, token_count;
};

// A block takes TOKENS tokens, which in a prompt share one reading of their LoRA.
DEVICE u32 own_token(const LoraArgs& args, int index) { return min(blockIdx.x * TOKENS + index, args.token_count - 1); }

// Calls `apply(update, a bit for each token that takes it)`. Tokens without a LoRA take an empty one.
template <class Apply> DEVICE void for_each_lora(const LoraArgs& args, Apply apply) {
    for (u32 left = (1 << TOKENS) - 1, users; left; left &= ~users) {
        const Update* lora = args.loras[own_token(args, __ffs(left) - 1)];
        users = 0;
        UNROLL for (int i = 0; i < TOKENS; i++) users |= (args.loras[own_token(args, i)] == lora) << i;
        apply(lora ? lora[args.update] : Update{}, users);
    }
}
