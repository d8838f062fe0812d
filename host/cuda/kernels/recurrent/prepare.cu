// The part of a recurrent layer in which tokens do not wait for each other: the convolution, unit
// lengths and the gates. A thread takes one dim of one head, for TOKENS tokens.
// Grid: (tokens / TOKENS, STATE_HEADS).

// The projections begin with KEY_HEADS queries, as many keys, and the values. KDA goes on with the
// low-rank inputs of its two gates, and a gated delta layer with the gates themselves.
constexpr int CHANNELS = 2 * KEY_HEADS * DIM + WIDTH;
constexpr int GATE_AT = CHANNELS + (LOW_RANK ? DIM : 0), STRENGTH_AT = GATE_AT + (LOW_RANK ? DIM : WIDTH);
constexpr int FORGET_AT = LOW_RANK ? CHANNELS : STRENGTH_AT + STATE_HEADS;

DEVICE void prepare_token(const RecurrentArgs& args, u32 token, float forget, float gate) {
    u32 head = blockIdx.y, dim = threadIdx.x, channel = head * DIM + dim, number = args.tokens[token].seq;
    if (number == 0) return;
    SeqInfo seq = args.seqs[number - 1];
    int index = token - seq.first_token, key_head = TILED ? head % KEY_HEADS : head / (STATE_HEADS / KEY_HEADS);
    const float* mixed = args.mixed + (u64)token * MIXED_STRIDE;

    float convolved[3];
    UNROLL for (int part = 0; part < 3; part++) {
        int past_at = DIM * DIM + part * (TAPS - 1) * DIM + dim, own = (part * KEY_HEADS + (part == 2 ? head : key_head)) * DIM + dim;
        float sum = 0.f;
        UNROLL for (int tap = 0; tap < TAPS; tap++) {
            int back = TAPS - 1 - tap;
            float input = back <= index       ? (mixed - back * MIXED_STRIDE)[own]
                          : seq.state_from < 0 ? 0.f
                                               : head_state(args, seq.state_from, head)[past_at + (index + tap) * DIM];
            sum += input * args.convolution[(tap * 3 + part) * WIDTH + channel];
            if (tap > 0 && index + 1 == seq.tokens) head_state(args, seq.state_to, head)[past_at + (tap - 1) * DIM] = input;
        }
        convolved[part] = sum * sigmoid(sum);
    }
    float query_squares = block_reduce(convolved[0] * convolved[0], Sum(), 0.f);
    float key_squares = block_reduce(convolved[1] * convolved[1], Sum(), 0.f);

    forget += args.forget_bias[LOW_RANK ? channel : head];
    HeadStep& step = *head_step(args, token, head);
    step.query[dim] = convolved[0] * rsqrtf((query_squares + UNIT_EPS) * DIM);
    step.key[dim] = convolved[1] * rsqrtf(key_squares + UNIT_EPS);
    step.value[dim] = convolved[2];
    step.decay[dim] = expf(-args.rates[head] * (fmaxf(forget, 0.f) + log1pf(expf(-fabsf(forget)))));
    step.gate[dim] = sigmoid(gate) * (LOW_RANK ? 1.f : gate) * args.gains[dim];
    if (dim == 0) step.strength = sigmoid(mixed[STRENGTH_AT + head]);
}

extern "C" __global__ void __launch_bounds__(DIM) kernel(RecurrentArgs args, u64* stamp) {
    __shared__ __align__(16) float2 low_rank[DIM][TOKENS];
    launch_dependents();
    u32 first = blockIdx.x * TOKENS, head = blockIdx.y, dim = threadIdx.x, channel = head * DIM + dim;
    if (LOW_RANK && first == 0)
        for (int at = 0; at < DIM; at += 32) prefetch(args.forget_out + dim * WIDTH + head * DIM + at), prefetch(args.gate_out + dim * WIDTH + head * DIM + at);
    await_inputs(stamp);

    float2 gates[TOKENS] = {};  // Of forgetting, and of the output.
    UNROLL for (int i = 0; i < TOKENS; i++) {
        const float* mixed = args.mixed + (u64)min(first + i, args.token_count - 1) * MIXED_STRIDE;
        if (LOW_RANK) low_rank[dim][i] = {mixed[FORGET_AT + dim], mixed[GATE_AT + dim]};
        else gates[i] = {mixed[FORGET_AT + head], mixed[GATE_AT + channel]};
    }
    if (LOW_RANK) {
        __syncthreads();
        _Pragma("unroll 16") for (int rank = 0; rank < DIM; rank++) {
            float forget = __ldg(args.forget_out + rank * WIDTH + channel), gate = __ldg(args.gate_out + rank * WIDTH + channel);
            UNROLL for (int i = 0; i < TOKENS; i++) gates[i].x += low_rank[rank][i].x * forget, gates[i].y += low_rank[rank][i].y * gate;
        }
    }
    UNROLL for (int i = 0; i < TOKENS; i++) if (first + i < args.token_count) prepare_token(args, first + i, gates[i].x, gates[i].y);
}
