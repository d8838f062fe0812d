// The fused MoE kernel: routing and both of the experts' products, for up to 8 tokens on Hopper.
// Grid: (multiprocessors).
//
// Separate kernels leave memory idle while one ends and the next starts. Here the copy engine keeps
// FLIGHT tiles on their way to each block throughout. Memory serves some blocks much faster than
// others, so they claim gate/up tiles from an atomic ticket counter. Down tiles are shared evenly,
// since a change of expert there is a change of input. A block waits only for tiles that running
// blocks have claimed, so any number may be resident.
//
// Column t is token t. Each of WARPS warps multiplies the same chunks of every tile, so its columns
// stay in registers. One more warp adds up their sums, and another issues the tiles' copies.

struct Matrices {
    const u8* weights;
    const float4* rows;  // For each pair of rows: two scales, then two biases.
};

// What the blocks share. It starts as zeros.
struct alignas(16) Exchange {
    u64 finished;  // Blocks that have claimed their last ticket, over all launches.
    u32 tickets;
    // A fence would queue behind the tiles, so an activation is its own signal: it is never +0.
    // Launches alternate between the two buffers, and each clears the other.
    alignas(16) f16 activations[2][MAX_CHOICES][padded(INTERMEDIATE)];
};

struct ExpertsArgs {
    Matrices gate_up, down;
    const TokenInfo* tokens;
    const float* router_logits;  // [tokens][ROUTER_STRIDE]
    const f16* normed;           // [tokens][padded HIDDEN]
    float* parts;                // [tokens][ACTIVE_EXPERTS][HIDDEN]
    Exchange* exchange;
    u32 token_count, unused;
    u32* clamps;
    const u8* upcoming;  // The weights of the product after this kernel.
};

// What a stage holds. A block takes its gate/up tiles, then its down tiles, and then an END.
enum Kind : u32 { GATE_UP, DOWN, END };

struct alignas(16) Tile {
    Kind kind;
    u32 expert, index, unused;
};

template <int ROWS, int INPUTS, bool IS_DOWN> struct Product {
    static constexpr int TILES = ceil_div(ROWS, 16), PAIRS = ROWS / 2, CHUNKS = ceil_div(INPUTS, CHUNK);
    static constexpr int WIDTH = INPUTS, TILE_BYTES = CHUNKS * CHUNK_BYTES;
    static constexpr Kind KIND = IS_DOWN ? DOWN : GATE_UP;
    using Own = Share<CHUNKS, WARPS>;
};
using GateUp = Product<2 * INTERMEDIATE, HIDDEN, false>;
using Down = Product<HIDDEN, INTERMEDIATE, true>;

constexpr int ROW_INFO_BYTES = 8 * sizeof(float4);
constexpr int FINISHER = WARPS, FETCHER = WARPS + 1, THREADS = 32 * (WARPS + 2);

// One token leaves seven columns free. With SPREAD each block of 32 inputs that a warp multiplies gets
// one to itself, and zeros elsewhere. The tensor cores then sum each block apart, so its scale is
// applied once to the sum and not to every weight.
constexpr bool SPREAD = CODEC == CODEC_MXFP4 && COLUMNS == 1 && !DETERMINISTIC;

// The ring of tiles. A block's steps are counted through both products.
extern __shared__ __align__(128) u8 stages[];  // [STAGES][STAGE_BYTES]: row info, then a tile.
__shared__ Tile held[STAGES];
__shared__ MBarrier filled[STAGES], summed[STAGES], emptied[STAGES];

DEVICE Tile await_tile(u32 step) {
    filled[step % STAGES].await(step / STAGES);
    return held[step % STAGES];
}

DEVICE u8* stage(u32 step) { return stages + step % STAGES * STAGE_BYTES; }
template <class P> DEVICE u8* warp_chunk(u32 step, int warp) { return stage(step) + ROW_INFO_BYTES + P::Own::first(warp) * CHUNK_BYTES; }

// Where a token's result from an expert goes.
struct Part {
    int row;  // token * ACTIVE_EXPERTS + rank; -1 if the token did not choose the expert.
    float weight;
};

// Every block works out the same routes.
__shared__ Choice choices[COLUMNS][ACTIVE_EXPERTS];

DEVICE Part find_part(u32 token, u32 expert) {
    Part part = {-1, 0.f};
    UNROLL for (int rank = 0; rank < ACTIVE_EXPERTS; rank++) {
        Choice choice = choices[token % COLUMNS][rank];
        if (token < COLUMNS && choice.expert == expert) part = {(int)token * ACTIVE_EXPERTS + rank, choice.weight};
    }
    return part;
}

// The distinct chosen experts. Lane v of a warp holds the v-th choice.
struct Chosen {
    u32 own, firsts;

    DEVICE Chosen(int lane) {
        own = lane < COLUMNS * ACTIVE_EXPERTS ? choices[lane / ACTIVE_EXPERTS][lane % ACTIVE_EXPERTS].expert : EXPERTS;
        u32 same = COLUMNS > 1 ? __match_any_sync(ALL_LANES, own) : 1u << lane;
        firsts = __ballot_sync(ALL_LANES, own < EXPERTS && __ffs(same) == lane + 1);
    }
    DEVICE u32 count() const { return __popc(firsts); }
    DEVICE u32 operator[](u32 index) const {
        if (COLUMNS == 1) return __shfl_sync(ALL_LANES, own, index);
        u32 lane = threadIdx.x % 32;
        bool holds = firsts >> lane & 1 && __popc(firsts & (1u << lane) - 1) == index;
        return __reduce_max_sync(ALL_LANES, holds ? own : 0);
    }
};

struct Fetcher {
    u32 step = 0;

    DEVICE void await_room() {
        if (step >= STAGES) emptied[step % STAGES].await(step / STAGES - 1), fence_copies();
    }

    template <class P> DEVICE void order(const Matrices& matrices, u32 expert, u32 index) {
        u32 tile = expert * P::TILES + index;
        MBarrier& done = filled[step % STAGES];
        if (threadIdx.x % 32 == 0) {
            held[step % STAGES] = {P::KIND, expert, index};
            if (step >= FLIGHT) filled[(step - FLIGHT) % STAGES].await((step - FLIGHT) / STAGES);
            done.arrive_expecting(ROW_INFO_BYTES + P::TILE_BYTES);
            copy_bulk(warp_chunk<P>(step, 0), matrices.weights + (u64)tile * P::TILE_BYTES, P::TILE_BYTES, done);
            copy_bulk(stage(step), matrices.rows + tile * 8, ROW_INFO_BYTES, done);
        }
        __syncwarp();
        step++;
    }

    // Lane 0 brings the first of FLIGHT tickets. A claim takes about as long as a tile, so each later
    // one is made a tile ahead: after the fence, which would wait for it, and with `atomicInc`, since
    // ptxas shares the result of an `atomicAdd` among the lanes at once.
    DEVICE void run(const ExpertsArgs& args, const Chosen& chosen, u32 claimed) {
        bool leads = threadIdx.x % 32 == 0;
        u32 count = chosen.count(), turns = COLUMNS == 1 ? ACTIVE_EXPERTS : count;
        for (u32 ticket; (ticket = __shfl_sync(ALL_LANES, claimed, 0)) < count * GateUp::TILES;) {
            await_room();
            if (step + 1 < FLIGHT) claimed = ticket + 1;
            else if (leads) claimed = atomicInc(&args.exchange->tickets, ~0u >> 1);
            // The experts take turns, so that memory stays busy while prefetched tiles are taken.
            order<GateUp>(args.gate_up, chosen[ticket % turns], ticket / turns);
        }
        u32 tiles = count * Down::TILES;
        _Pragma("unroll 1") for (u32 at = blockIdx.x * tiles / BLOCKS; at < (blockIdx.x + 1) * tiles / BLOCKS; at++) {
            await_room();
            order<Down>(args.down, chosen[at / Down::TILES], at % Down::TILES);
        }
        launch_dependents();
        await_room();
        if (!leads) return;
        held[step % STAGES] = {END};
        filled[step % STAGES].arrive();
        if (atomicAdd(&args.exchange->finished, 1) % BLOCKS == BLOCKS - 1) args.exchange->tickets = 0;
        // Memory would be idle while the last tiles are multiplied.
        constexpr int SHARE = UPCOMING_BYTES / BLOCKS / 128 * 128;
        if (!SHARE || !step) return;
        filled[(step - 1) % STAGES].await((step - 1) / STAGES);
        prefetch_range(args.upcoming + blockIdx.x * SHARE, SHARE);
    }
};

DEVICE u32 load_fresh(const f16* from) {
    u32 value;
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
    return value;
}

DEVICE void publish(f16* to, f16 activation) {
    constexpr f16 MINUS_ZERO = 0x8000;
    asm volatile("st.relaxed.gpu.global.u16 [%0], %1;" ::"l"(to), "h"(activation ? activation : MINUS_ZERO) : "memory");
}

// A warp's chunks of the columns, and their products with the tiles.
template <class P> struct Multiplier {
    static constexpr int ROUNDS = P::Own::ROUNDS, STRIDE = P::Own::STRIDE;
    u32 b[8 * ROUNDS] = {};

    static DEVICE bool exists(int round) { return P::CHUNKS % WARPS == 0 || P::Own::has(threadIdx.x / 32, round); }

    // Reads COUNT pairs of a row's inputs, from `place(i)` or none if that is -1. Activations are
    // read until all have come.
    template <int COUNT, class Place> static DEVICE void read(u32* to, const f16* inputs, int row, Place place) {
        int first = P::Own::first(threadIdx.x / 32) * CHUNK + threadIdx.x % 4 * 2;
        const f16* own = inputs + row * P::CHUNKS * CHUNK + first;
        for (bool missing = row >= 0; missing;) {
            u32 least = ~0u;
            UNROLL for (int i = 0; i < COUNT; i++) {
                if (place(i) < 0 || (P::WIDTH % CHUNK && first + place(i) >= P::WIDTH)) continue;
                to[i] = P::KIND == DOWN ? load_fresh(own + place(i)) : *(const u32*)(own + place(i));
                least = __vminu2(least, to[i]);
            }
            missing = P::KIND == DOWN && !(least >> 16 && least << 16);
        }
        __syncwarp();
    }

    // Lanes 4t to 4t + 3 name token t's row, if it has one.
    DEVICE void load(const f16* inputs, int row) {
        if (!SPREAD) return read<8 * ROUNDS>(b, inputs, row, [](int i) { return exists(i / 8) ? i / 8 * STRIDE * CHUNK + i % 8 * 8 : -1; });
        u32 block = threadIdx.x % 32 / 4, own[4] = {};
        row = __shfl_sync(ALL_LANES, row, 0);
        bool has_block = block / 2 < ROUNDS && exists(block / 2);
        read<4>(own, inputs, has_block ? row : -1, [&](int i) { return (int)(block / 2 * STRIDE * CHUNK + block % 2 * 32 + 8 * i); });
        UNROLL for (int i = 0; i < 8 * ROUNDS; i++) b[i] = block == i / 4 ? own[i % 4] : 0;
    }

    DEVICE void take(u32 step) {
        int lane = threadIdx.x % 32;
        u8* own = warp_chunk<P>(step, threadIdx.x / 32);
        float sums[2][4] = {};
        UNROLL for (int round = 0; round < ROUNDS; round++) {
            if (!exists(round)) break;
            Packed packed;
            load_chunk<FromShared>(packed, own + round * STRIDE * CHUNK_BYTES, lane);
            UNROLL for (int i = 0; i < 4; i++) {
                u32 a[4];
                SPREAD ? decode_unscaled(a, packed, i) : decode(a, packed, i);
                mma(sums[i % 2 * SECOND_CHAIN], a, b[8 * round + 2 * i], b[8 * round + 2 * i + 1]);
            }
        }
        // A lane's sums overwrite weights that it alone reads.
        float4 sum = join_chains(sums);
        if (SPREAD) {
            // A lane has the two blocks of one round.
            int round = lane % 4 < ROUNDS && exists(lane % 4) ? lane % 4 : 0;
            float4 scales = block_scales(own + round * STRIDE * CHUNK_BYTES, lane);
            ((float2*)own)[2 * lane] = {sum.x * scales.x + sum.y * scales.y, sum.z * scales.z + sum.w * scales.w};
        } else {
            ((float4*)own)[lane] = sum;
        }
        __syncwarp();
        if (lane == 0) summed[step % STAGES].arrive();
    }
};

// Adds up the warps' sums, and writes the results.
template <class P> DEVICE void finish(const ExpertsArgs& args, f16* activations, u32 step, const Tile& tile) {
    int lane = threadIdx.x % 32;
    u32 pair = tile.index * 8 + lane / 4;
    Part parts[2] = {find_part(lane % 4 * 2, tile.expert), find_part(lane % 4 * 2 + 1, tile.expert)};
    float4 sum = {}, rows = ((const float4*)stage(step))[lane / 4];
    summed[step % STAGES].await(step / STAGES);
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
        float4 more = ((const float4*)warp_chunk<P>(step, warp))[lane];
        sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
    }
    __syncwarp();
    if (lane == 0) emptied[step % STAGES].arrive();
    if (SPREAD) sum = {quad_sum(sum.x), 0.f, quad_sum(sum.y), 0.f};
    UNROLL for (int i = 0; i < 2; i++) {
        if (parts[i].row < 0 || pair >= P::PAIRS) continue;
        float a = (i ? sum.y : sum.x) * rows.x + rows.z, b = (i ? sum.w : sum.z) * rows.y + rows.w;
        if (P::KIND == DOWN) ((float2*)args.parts)[parts[i].row * P::PAIRS + pair] = {a * parts[i].weight, b * parts[i].weight};
        else {
            f16 bits = gated(a, b);
            publish(activations + parts[i].row * padded(INTERMEDIATE) + pair, bits);
            checked(args.clamps, bits, parts[i].row / ACTIVE_EXPERTS);
        }
    }
}

// Memory is idle from the end of attention until the experts are chosen. So the norm before attention
// has run the router too, which mostly picks the same experts, and a whole warp of each block brings
// a share of the likeliest ones' gate/up tiles into L2. These logits may be stale or half rewritten,
// which can only waste the prefetch.
DEVICE void prefetch_forecast(const ExpertsArgs& args) {
    constexpr int EXPERT_BYTES = GateUp::TILES * GateUp::TILE_BYTES, SHARE = ceil_div(EXPERT_BYTES, 128 * BLOCKS) * 128;
    int rank = threadIdx.x % 32, first = blockIdx.x * SHARE;
    u32 expert = choose_experts(args.router_logits, rank).expert;
    if (rank >= ACTIVE_EXPERTS) return;
    int bytes = min(SHARE, min(EXPERT_BYTES, FORECAST_BYTES - rank * EXPERT_BYTES) - first);
    if (bytes > 0) prefetch_range(args.gate_up.weights + (u64)expert * EXPERT_BYTES + first, bytes);
}

// The launch bound limits the kernel to 64 registers, which leaves room for a small kernel to start
// beside it.
extern "C" __global__ void __launch_bounds__(1024) kernel(ExpertsArgs args, u64* stamp) {
    __shared__ u32 side;
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    if (threadIdx.x < STAGES) filled[threadIdx.x].init(1), summed[threadIdx.x].init(WARPS), emptied[threadIdx.x].init(1);
    fence_copies();
    u32 live = __ballot_sync(ALL_LANES, lane < args.token_count && args.tokens[lane].seq);
    if (FORECAST_BYTES && warp == FETCHER) prefetch_forecast(args);
    await_inputs(stamp);
    u32 ticket = threadIdx.x == 32 * FETCHER ? atomicAdd(&args.exchange->tickets, FLIGHT) : 0;
    if (threadIdx.x == 32 * FINISHER) side = __ldcg(&args.exchange->finished) / BLOCKS % 2;
    for (int token = warp; token < COLUMNS; token += THREADS / 32) {
        Choice choice = live >> token & 1 ? choose_experts(args.router_logits + token * ROUTER_STRIDE, lane) : Choice{EXPERTS, 0.f};
        if (lane < ACTIVE_EXPERTS) choices[token][lane] = choice;
    }
    __syncthreads();

    u32 step = 0;
    Tile tile;
    f16* activations = args.exchange->activations[side][0];
    if (warp == FETCHER) {
        Fetcher().run(args, Chosen(lane), ticket);
    } else if (warp == FINISHER) {
        uint4* other_side = (uint4*)args.exchange->activations[side ^ 1];
        for (u32 at = blockIdx.x * 32 + lane; at < MAX_CHOICES * padded(INTERMEDIATE) / 8; at += BLOCKS * 32) other_side[at] = {};
        for (; (tile = await_tile(step)).kind == GATE_UP; step++) finish<GateUp>(args, activations, step, tile);
        launch_dependents();
        for (; tile.kind == DOWN; tile = await_tile(++step)) finish<Down>(args, activations, step, tile);
    } else {
        Multiplier<GateUp> gate_up;
        gate_up.load(args.normed, live >> lane / 4 & 1 ? lane / 4 : -1);
        for (; (tile = await_tile(step)).kind == GATE_UP; step++) gate_up.take(step);
        launch_dependents();
        Multiplier<Down> down;
        for (u32 loaded = EXPERTS; tile.kind == DOWN; tile = await_tile(++step)) {
            if (tile.expert != loaded) down.load(activations, find_part(lane / 4, tile.expert).row);
            loaded = tile.expert;
            down.take(step);
        }
    }
}
