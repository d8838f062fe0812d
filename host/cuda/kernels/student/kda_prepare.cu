// The part of KDA in which tokens do not wait for each other: the convolution, unit lengths and the
// gates. A thread takes one dim of one head. Grid: (tokens, HEADS).

extern "C" __global__ void __launch_bounds__(HEAD_DIM) kernel(KdaArgs args, u64* stamp) {
    __shared__ float2 low_rank[HEAD_DIM];
    launch_dependents();
    u32 token = blockIdx.x, head = blockIdx.y, dim = threadIdx.x, channel = head * HEAD_DIM + dim;
    u32 number = args.tokens[token].seq;
    if (token == 0)
        for (int at = 0; at < HEAD_DIM; at += 32)
            prefetch(args.forget_out + dim * WIDTH + head * HEAD_DIM + at), prefetch(args.gate_out + dim * WIDTH + head * HEAD_DIM + at);
    await_inputs(stamp);
    if (number == 0) return;
    SeqInfo seq = args.seqs[number - 1];
    int index = token - seq.first_token;
    const float* mixed = args.mixed + (u64)token * MIXED_STRIDE;
    low_rank[dim] = make_float2(mixed[FORGET_AT + dim], mixed[GATE_AT + dim]);

    float convolved[3];
    UNROLL for (int part = 0; part < 3; part++) {
        int past_at = HEAD_DIM * HEAD_DIM + part * (TAPS - 1) * HEAD_DIM + dim;
        float sum = 0.f;
        UNROLL for (int tap = 0; tap < TAPS; tap++) {
            int back = TAPS - 1 - tap;
            float input = back <= index       ? (mixed - back * MIXED_STRIDE)[part * WIDTH + channel]
                          : seq.state_from < 0 ? 0.f
                                               : head_state(args, seq.state_from, head)[past_at + (index + tap) * HEAD_DIM];
            sum += input * args.convolution[(tap * 3 + part) * WIDTH + channel];
            if (tap > 0 && index + 1 == seq.tokens) head_state(args, seq.state_to, head)[past_at + (tap - 1) * HEAD_DIM] = input;
        }
        convolved[part] = sum * sigmoid(sum);
    }
    // These also make `low_rank` visible to the block.
    float query_squares = block_reduce(convolved[0] * convolved[0], Sum(), 0.f);
    float key_squares = block_reduce(convolved[1] * convolved[1], Sum(), 0.f);

    float forget = args.forget_bias[channel], gate = 0.f;
    _Pragma("unroll 32") for (int rank = 0; rank < HEAD_DIM; rank++) {
        forget += low_rank[rank].x * __ldg(args.forget_out + rank * WIDTH + channel);
        gate += low_rank[rank].y * __ldg(args.gate_out + rank * WIDTH + channel);
    }
    HeadStep& step = args.steps[(u64)token * HEADS + head];
    step.query[dim] = convolved[0] * rsqrtf(query_squares + UNIT_EPS) * SCORE_SCALE;
    step.key[dim] = convolved[1] * rsqrtf(key_squares + UNIT_EPS);
    step.value[dim] = convolved[2];
    step.decay[dim] = expf(-args.rates[head] * (fmaxf(forget, 0.f) + log1pf(expf(-fabsf(forget)))));
    step.gate[dim] = sigmoid(gate) * args.gains[dim];
    if (dim == 0) step.strength = sigmoid(mixed[STRENGTH_AT + head]);
}
