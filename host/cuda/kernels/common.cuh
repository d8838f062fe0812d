// Types and helpers for every kernel. NVRTC has no CUDA headers, so F16 is raw bits and inline PTX.
// Upper-case names that are not defined here come from the host: see `source.rs` and `pass/`.

typedef unsigned char u8;
typedef unsigned short f16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ALL_LANES 0xffffffffu
#define NEG_INF __int_as_float(0xff800000)

constexpr int PAGE_TOKENS = 32;
constexpr int CHUNK = 64;  // Inputs in one piece of a packed matrix; activation rows are padded to it.
constexpr float F16_MAX = 65504.f;
constexpr float LOG2_E = 1.4426950409f;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int padded(int width) { return ceil_div(width, CHUNK) * CHUNK; }

// One token of a step. Padding up to a graph's size has no cache entries and no output.
struct TokenInfo {
    const float* steering;  // [hooks][HIDDEN + 4]: a direction, then its norm. Null if unsteered.
    u32 token, position;
    int entry[2];  // page * PAGE_TOKENS + offset, in the full and the window pool; -1 for none.
    int output;    // The output that this token's pass feeds; -1 for none.
    u32 seq;       // The batch entry, counted from 1; 0 for padding.
};

// On Hopper a kernel starts while its predecessors still run, so that it can fetch its weights
// early. Until `await_inputs` it may rely only on what was there before the step, and write nothing.
DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// When profiling, `stamp` takes the time at which the inputs became ready.
DEVICE void await_inputs(u64* stamp) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    if (stamp && (threadIdx.x | blockIdx.x | blockIdx.y | blockIdx.z) == 0) {
        u64 now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
        *stamp = now;
    }
}

// Rounds two floats to F16, `low` first in memory. Overflow saturates; NaN stays NaN.
DEVICE u32 pack_f16(float low, float high) {
    u32 bits;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

DEVICE bool is_clamped(u32 bits) { return (bits & 0x7fff) == 0x7bff || (bits >> 16 & 0x7fff) == 0x7bff; }

// Passes on two F16 values of a token, and tells the host if either has saturated. `clamps` is host
// memory: a flag for the step, then one for each of its tokens.
DEVICE u32 checked(u32* clamps, u32 bits, u32 token) {
    if (is_clamped(bits)) clamps[0] = 1, clamps[1 + token] = 1;
    return bits;
}

DEVICE float2 unpack_f16(u32 bits) {
    float2 pair;
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(pair.x), "=f"(pair.y) : "r"(bits));
    return pair;
}

DEVICE u32 mul_f16(u32 a, u32 b) {
    asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }

DEVICE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// The feed-forward block's activation. GELU's tanh is the sigmoid of a cubic.
DEVICE f16 gated(float gate, float up) {
    gate = fminf(gate, GLU_LIMIT), up = fminf(fmaxf(up, -GLU_LIMIT), GLU_LIMIT) + GLU_SHIFT;
    float bent = GLU_CUBIC == 0.f ? gate : gate + GLU_CUBIC * gate * gate * gate;
    return pack_f16(__fdividef(gate, 1.f + fast_exp2(fminf(-GLU_ALPHA * LOG2_E * bent, 120.f))) * up, 0.f);
}

// sum[16 x 8] += a[16 x 16] * b[16 x 8]. With g = lane / 4 and t = lane % 4, a lane holds
// a: rows g, g + 8, g, g + 8 at inputs 2t, 2t, 2t + 8, 2t + 8 (two inputs a register);
// b: column g at inputs 2t and 2t + 8; sum: columns 2t and 2t + 1 of row g, then of row g + 8.
DEVICE void mma(float* sum, const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// The `b` operands of two consecutive `mma`s; each lane names 16 bytes of column lane % 8.
DEVICE uint4 load_columns(u32 address) {
    uint4 b;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(b.x), "=r"(b.y), "=r"(b.z), "=r"(b.w) : "r"(address) : "memory");
    return b;
}

DEVICE void copy_async(u32 to_shared, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to_shared), "l"(from) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Asks for a range to be brought into L2, without waiting. Both numbers are multiples of 16.
DEVICE void prefetch_range(const u8* address, u32 bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
#endif
}

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Max {
    template <class T> DEVICE T operator()(T a, T b) const { return max(a, b); }
};

template <class T, class Op> DEVICE T warp_reduce(T value, Op op) {
    UNROLL for (int step = 16; step; step /= 2) value = op(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

// Over the four lanes that hold one row of an `mma`'s sums.
DEVICE float quad_sum(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

// Every thread of the block calls it, and every thread gets the result.
template <class T, class Op> DEVICE T block_reduce(T value, Op op, T neutral) {
    __shared__ T of_warp[32];
    value = warp_reduce(value, op);
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_reduce(threadIdx.x % 32 < blockDim.x / 32 ? of_warp[threadIdx.x % 32] : neutral, op);
}

// Maps floats to unsigned integers of the same order.
DEVICE u32 ordered_bits(float value) {
    u32 bits = __float_as_uint(value);
    return bits ^ (bits >> 31 ? 0xffffffffu : 0x80000000u);
}

// One head's part of a page: keys, then values, each laid out so that a warp's 16-byte loads are
// contiguous and arrive as `mma` operands. With FACTORED, all queries share one such head, which has
// the dim factors of each rank in turn, and then the head factors.
constexpr int HEAD_PAGE = (KEY_RANK + VALUE_RANK) * PAGE_TOKENS * (HEAD_DIM + (FACTORED ? HEADS : 0));
DEVICE int key_index(int entry, int dim) { return dim / 32 * (32 * PAGE_TOKENS) + entry * 32 + dim % 32; }
DEVICE int value_index(int entry, int dim) {
    return (KEY_RANK * HEAD_DIM + dim) * PAGE_TOKENS + entry % 8 / 2 * 8 + entry / 8 * 2 + entry % 2;
}
// `rank` counts those of keys, then those of values.
DEVICE int factor_index(int entry, int rank, int head) { return value_index(entry, VALUE_RANK * HEAD_DIM + rank * HEADS + head); }

// The cache holds only finite values: masked entries are multiplied by zero, and pages are reused.
DEVICE u32 pack_finite(float a, float b) { return pack_f16(fmaxf(a, -F16_MAX), fmaxf(b, -F16_MAX)); }
DEVICE u32 rotate(float a, float b, float2 rotation) { return pack_finite(a * rotation.x - b * rotation.y, b * rotation.x + a * rotation.y); }

// Writes dims `dim` and `dim + 1` of a cache entry. `head` counts key heads, then value heads.
DEVICE void store_kv_pair(f16* cache, u32 entry, u32 head, u32 dim, u32 bits) {
    f16* page = cache + (u64)(entry / PAGE_TOKENS * KV_HEADS + head % KV_HEADS) * HEAD_PAGE;
    if (head < KV_HEADS) {
        *(u32*)(page + key_index(entry % PAGE_TOKENS, dim)) = bits;
    } else {
        page[value_index(entry % PAGE_TOKENS, dim)] = bits;
        page[value_index(entry % PAGE_TOKENS, dim + 1)] = bits >> 16;
    }
}
