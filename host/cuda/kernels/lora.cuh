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
    u64 rows;
};

DEVICE Update own_update(const LoraArgs& args) { return args.loras[blockIdx.x] ? args.loras[blockIdx.x][args.update] : Update{}; }
