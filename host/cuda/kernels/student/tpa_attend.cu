// Tensor product attention for one head of one token, straight from the cached factors. Each of
// WARPS warps takes every WARPS-th page, with a running softmax in base 2. Grid: (tokens, HEADS).

constexpr int PAIRS = HEAD_DIM / 2, OWN_PAIRS = ceil_div(PAIRS, 32);
constexpr float NO_SCORE = -1e30f;

extern "C" __global__ void __launch_bounds__(32 * WARPS) kernel(TpaArgs args, u64* stamp) {
    __shared__ __align__(16) float2 query[PAIRS];
    __shared__ __align__(16) float shares[WARPS][PAGE_TOKENS][VALUE_RANK];
    __shared__ float2 of_warp[WARPS][PAIRS + 1];  // The sums, then the peak and the total.
    launch_dependents();
    u32 token = blockIdx.x, head = blockIdx.y, number = args.tokens[token].seq;
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    await_inputs(stamp);
    if (number == 0) return;
    const SeqInfo& seq = args.seqs[number - 1];
    int last = seq.cache_index + token - seq.first_token, first = max(last + 1 - (int)args.window, 0);
    const u32* table = args.lists + seq.pages[args.pool];

    // RoPE is linear, so the query is rotated after its factors are joined.
    const float* mixed = args.mixed + (u64)token * MIXED_STRIDE;
    for (int pair = threadIdx.x; pair < PAIRS; pair += 32 * WARPS) {
        float x = 0.f, y = 0.f;
        UNROLL for (int rank = 0; rank < QUERY_RANK; rank++) {
            const float* dims = mixed + QUERY_DIMS_AT + rank * HEAD_DIM;
            float weight = mixed[head * QUERY_RANK + rank];
            x += weight * dims[pair], y += weight * dims[PAIRS + pair];
        }
        float2 rotation = args.rotations[token * PAIRS + pair];
        float scale = SCORE_SCALE * LOG2_E / (QUERY_RANK * KEY_RANK);
        query[pair] = make_float2((x * rotation.x - y * rotation.y) * scale, (y * rotation.x + x * rotation.y) * scale);
    }
    __syncthreads();

    float peak = NO_SCORE, total = 0.f;
    float2 sums[OWN_PAIRS] = {};
    for (int index = first / PAGE_TOKENS + warp; index <= last / PAGE_TOKENS; index += WARPS) {
        const FactorPage& page = args.cache[table[index]];
        float score = 0.f;
        UNROLL for (int rank = 0; rank < KEY_RANK; rank++) {
            float sum = 0.f;
            UNROLL for (int piece = 0; piece < HEAD_DIM / 8; piece++) {
                uint4 bits = page.key_dims[rank * (HEAD_DIM / 8) + piece][lane];
                u32 words[4] = {bits.x, bits.y, bits.z, bits.w};
                UNROLL for (int word = 0; word < 4; word++) {
                    float2 key = unpack_f16(words[word]), own = query[piece * 4 + word];
                    sum += key.x * own.x + key.y * own.y;
                }
            }
            score += sum * widen(page.key_heads[head * KEY_RANK + rank][lane]);
        }
        int cache_index = index * PAGE_TOKENS + lane;
        bool seen = cache_index >= first && cache_index <= last;
        float new_peak = fmaxf(peak, warp_reduce(seen ? score : NO_SCORE, Max()));
        float kept = fast_exp2(peak - new_peak), share = seen ? fast_exp2(score - new_peak) : 0.f;
        peak = new_peak, total = total * kept + warp_reduce(share, Sum());

        __syncwarp();
        UNROLL for (int rank = 0; rank < VALUE_RANK; rank++)
            shares[warp][lane][rank] = share * widen(page.value_heads[head * VALUE_RANK + rank][lane]);
        __syncwarp();
        UNROLL for (int i = 0; i < OWN_PAIRS; i++) {
            int pair = min(i * 32 + lane, PAIRS - 1);
            sums[i].x *= kept, sums[i].y *= kept;
            _Pragma("unroll 16") for (int entry = 0; entry < PAGE_TOKENS; entry++)
                UNROLL for (int rank = 0; rank < VALUE_RANK; rank++) {
                    float2 value = unpack_f16(page.value_dims[entry][rank][pair]);
                    sums[i].x += shares[warp][entry][rank] * value.x, sums[i].y += shares[warp][entry][rank] * value.y;
                }
        }
    }
    UNROLL for (int i = 0; i < OWN_PAIRS; i++)
        if (i * 32 + lane < PAIRS) of_warp[warp][i * 32 + lane] = sums[i];
    if (lane == 0) of_warp[warp][PAIRS] = make_float2(peak, total);
    __syncthreads();

    for (int pair = threadIdx.x; pair < PAIRS; pair += 32 * WARPS) {
        float top = NO_SCORE, mass = 0.f;
        float2 sum = {0.f, 0.f};
        UNROLL for (int other = 0; other < WARPS; other++) top = fmaxf(top, of_warp[other][PAIRS].x);
        UNROLL for (int other = 0; other < WARPS; other++) {
            float weight = fast_exp2(of_warp[other][PAIRS].x - top);
            mass += of_warp[other][PAIRS].y * weight;
            sum.x += of_warp[other][pair].x * weight, sum.y += of_warp[other][pair].y * weight;
        }
        // The share of the softmax that the sink leaves.
        float gate = args.sinks ? sigmoid(top / LOG2_E + logf(mass) - args.sinks[head]) : 1.f;
        float scale = gate / (mass * VALUE_RANK);
        ((u32*)(args.output + (u64)token * padded(WIDTH) + head * HEAD_DIM))[pair] = checked(args.clamps, pack_f16(sum.x * scale, sum.y * scale), token);
    }
}
