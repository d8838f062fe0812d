// Sorts a step's (token, expert) assignments by expert, and cuts them into items of ITEM_COLUMNS.
// Every block ranks some tokens; the last block to finish does the sort.

struct RouteArgs {
    const TokenInfo* tokens;
    const float* logits;  // [tokens][ROUTER_STRIDE]
    Choice* choices;      // [tokens][ACTIVE_EXPERTS]
    Assignment* assignments;
    Item* items;
    u32* finished;
    u32 token_count, item_count;
};

extern "C" __global__ void __launch_bounds__(1024) kernel(RouteArgs args, u64* stamp) {
    __shared__ u32 counts[EXPERTS], starts[EXPERTS], first_items[EXPERTS + 1], taken[EXPERTS];
    __shared__ bool is_last;
    int lane = threadIdx.x % 32;
    u32 token = blockIdx.x * 32 + threadIdx.x / 32;
    bool live = token < args.token_count && args.tokens[token].seq;
    for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) counts[expert] = taken[expert] = 0;
    launch_dependents();
    await_inputs(stamp);

    if (token < args.token_count) {
        Choice choice = live ? choose_experts(args.logits + token * ROUTER_STRIDE, lane) : Choice{EXPERTS, 0.f};
        if (lane < ACTIVE_EXPERTS) args.choices[token * ACTIVE_EXPERTS + lane] = choice;
    }
    if (gridDim.x > 1) {
        __threadfence();
        __syncthreads();
        if (threadIdx.x == 0) is_last = atomicInc(args.finished, gridDim.x - 1) == gridDim.x - 1;
        __syncthreads();
        if (!is_last) return;
        __threadfence();
    }
    __syncthreads();

    u32 parts = args.token_count * ACTIVE_EXPERTS;
    for (u32 part = threadIdx.x; part < parts; part += blockDim.x) {
        u32 expert = args.choices[part].expert;
        if (expert < EXPERTS) atomicAdd(&counts[expert], 1);
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert <= EXPERTS; expert += blockDim.x) {
        u32 start = 0, item = 0;
        for (int before = 0; before < expert; before++) {
            start += counts[before];
            item += ceil_div(counts[before], ITEM_COLUMNS);
        }
        first_items[expert] = item;
        if (expert == EXPERTS) break;
        starts[expert] = start;
        for (u32 done = 0; done < counts[expert]; done += ITEM_COLUMNS)
            args.items[item++] = {(u32)expert, start + done, min(counts[expert] - done, ITEM_COLUMNS), 0};
    }
    __syncthreads();
    for (u32 item = first_items[EXPERTS] + threadIdx.x; item < args.item_count; item += blockDim.x)
        args.items[item] = {0, 0, 0, 0};
    // The order within an expert varies from run to run. Columns are independent, so results do
    // not.
    for (u32 part = threadIdx.x; part < parts; part += blockDim.x) {
        Choice choice = args.choices[part];
        if (choice.expert >= EXPERTS) continue;
        u32 index = starts[choice.expert] + atomicAdd(&taken[choice.expert], 1);
        args.assignments[index] = {part / ACTIVE_EXPERTS, part, choice.weight, 0};
    }
}
