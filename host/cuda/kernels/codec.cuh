// Decodes packed weights into `mma` operands. `pack.rs` writes this layout.
//
// A matrix is cut into tiles of 16 rows, and a tile into chunks of 64 inputs. A chunk is PLANES
// planes of 16 bytes for each lane, then any high bits, then scales for each group of four lanes.
// Rows 2g and 2g + 1 of a tile are the operand's rows g and g + 8, so that one lane ends up with a
// rotary pair, or with a gate and its up.

#define CODEC_F16 0
#define CODEC_Q8 1
#define CODEC_MXFP4 2
#define CODEC_Q4 4
#define CODEC_Q5 5
#define CODEC_Q6 6

constexpr int PLANES = CODEC == CODEC_F16 ? 4 : CODEC == CODEC_Q8 ? 2 : 1;
constexpr int HIGH_WORDS = CODEC >= CODEC_Q4 ? CODEC - CODEC_Q4 : 0;
constexpr int SCALE_WORDS = CODEC == CODEC_F16 ? 0 : CODEC == CODEC_MXFP4 ? 1 : CODEC == CODEC_Q8 ? 2 : 4;
constexpr int CHUNK_BYTES = PLANES * 512 + HIGH_WORDS * 128 + SCALE_WORDS * 32;

// Under DETERMINISTIC every kernel sums a row alike. Its chunks are cut into a fixed number of
// segments, and each segment is one chain of tensor-core steps that starts from zero.
__host__ __device__ constexpr int segment_start(int segment, int segments, int chunks) { return segment * chunks / segments; }
// Otherwise a warp alternates between two chains, which hides their latency.
constexpr int SECOND_CHAIN = DETERMINISTIC ? 0 : 1;

// The chunks of a tile that one of COUNT warps multiplies: a segment, or every COUNT-th.
template <int ALL, int COUNT> struct Share {
    static constexpr int STRIDE = DETERMINISTIC ? 1 : COUNT, ROUNDS = ceil_div(ALL, COUNT);
    static DEVICE int first(int share) { return DETERMINISTIC ? segment_start(share, COUNT, ALL) : share; }
    static DEVICE bool has(int share, int round) {
        return first(share) + round * STRIDE < (DETERMINISTIC ? first(share + 1) : ALL);
    }
};

// One lane's share of a chunk.
struct alignas(16) Packed {
    u32 low[PLANES * 4], scales[4], high[2];
};

// Weights are read once, so they bypass L1. Read-only (`.nc`) loads are the faster kind, but ptxas
// moves them behind `await_inputs`; those that are to overlap the wait use the ordinary kind.
#define DEFINE_GLOBAL_SOURCE(NAME, LOAD)                                                                        \
    struct NAME {                                                                                               \
        template <int WORDS> static DEVICE void read(u32* to, const u8* from) {                                 \
            if constexpr (WORDS == 4)                                                                           \
                asm volatile(LOAD ".L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"                                       \
                             : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));                 \
            if constexpr (WORDS == 2) asm volatile(LOAD ".v2.u32 {%0,%1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from)); \
            if constexpr (WORDS == 1) asm volatile(LOAD ".u32 %0, [%1];" : "=r"(to[0]) : "l"(from));            \
        }                                                                                                       \
    };
DEFINE_GLOBAL_SOURCE(FromGlobal, "ld.global.nc.L1::no_allocate")
DEFINE_GLOBAL_SOURCE(FromGlobalEarly, "ld.global.L1::no_allocate")

struct FromShared {
    template <int WORDS> static DEVICE void read(u32* to, const u8* from) {
        if constexpr (WORDS == 4) *(uint4*)to = *(const uint4*)from;
        if constexpr (WORDS == 2) *(uint2*)to = *(const uint2*)from;
        if constexpr (WORDS == 1) *to = *(const u32*)from;
    }
};

template <class Source> DEVICE void load_chunk(Packed& packed, const u8* chunk, int lane) {
    UNROLL for (int plane = 0; plane < PLANES; plane++)
        Source::template read<4>(packed.low + 4 * plane, chunk + plane * 512 + lane * 16);
    Source::template read<HIGH_WORDS>(packed.high, chunk + PLANES * 512 + lane * HIGH_WORDS * 4);
    Source::template read<SCALE_WORDS>(packed.scales, chunk + PLANES * 512 + HIGH_WORDS * 128 + lane / 4 * SCALE_WORDS * 4);
}

// Has a warp start copying a chunk. Both addresses are the lane's own.
DEVICE void copy_chunk(u32 to_shared, const u8* from, int lane) {
    UNROLL for (int at = 0; at < CHUNK_BYTES; at += 512)
        if (at + 512 <= CHUNK_BYTES || at + lane * 16 < CHUNK_BYTES) copy_async(to_shared + at, from + at);
}

DEVICE u32 sub_f16(u32 a, u32 b) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
DEVICE u32 fma_f16(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}
// The compiler would spend two instructions on this. Updating `base` in place serialises `wgmma`.
DEVICE u32 with_bits(u32 base, u32 word, u32 mask) {
    u32 bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(bits) : "r"(word), "r"(mask), "r"(base));
    return bits;
}
// In this form it costs no instruction, since F16 arithmetic can pick its operands' halves.
DEVICE u32 both_halves(u32 word, int half) {
    u32 both;
    asm("mov.b32 %0, {%1, %1};" : "=r"(both) : "h"((f16)(word >> 16 * half)));
    return both;
}

// As `decode`, for MXFP4 without its scales. A code's sign at bit 15 and its magnitude at bits 11 to 9
// make the F16 of its value times 2^-14, subnormals included. Each byte holds one code in that shape
// and one in the gaps.
DEVICE void decode_unscaled(u32 (&a)[4], const Packed& packed, int step) {
    constexpr u32 CODE = 0x8e008e00, SIGNS = 0x80808080;
    u32 word = packed.low[step], gaps;
    asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(gaps) : "r"(word << 7), "r"(word >> 3), "n"(SIGNS));
    a[0] = word & CODE, a[1] = word << 8 & CODE, a[2] = gaps & CODE, a[3] = gaps << 8 & CODE;
}

// Those scales, in a chunk in shared memory: both blocks of the lane's first row, then of its second.
DEVICE float4 block_scales(const u8* chunk, int lane) {
    u32 bytes = ((const u32*)(chunk + 512))[lane / 4];
    float2 first = unpack_f16(bytes << 8 & 0xff00ff00), second = unpack_f16(bytes & 0xff00ff00);
    return {first.x, first.y, second.x, second.y};
}

// The operand for inputs 16 * step to 16 * step + 15 of a chunk. Register r belongs to row r % 2.
DEVICE void decode(u32 (&a)[4], const Packed& packed, int step) {
    constexpr u32 F16_1024 = 0x64006400;  // An integer below 1024 in its low bits adds itself.
    int block = step / 2;
#if CODEC == CODEC_F16
    UNROLL for (int r = 0; r < 4; r++) a[r] = packed.low[4 * step + r];
#elif CODEC == CODEC_Q8
    UNROLL for (int r = 0; r < 4; r++) {
        u32 biased = __byte_perm(packed.low[2 * step + r / 2], F16_1024, r % 2 ? 0x5352 : 0x5150);
        a[r] = mul_f16(sub_f16(biased, F16_1024 + 0x00800080), both_halves(packed.scales[block], r % 2));
    }
#elif CODEC == CODEC_MXFP4
    decode_unscaled(a, packed, step);
    // A scale is the high byte of an F16 power of two.
    UNROLL for (int r = 0; r < 4; r++) a[r] = mul_f16(a[r], __byte_perm(packed.scales[0], 0, 0x0404 + 0x1010 * (2 * block + r % 2)));
#else
    UNROLL for (int r = 0; r < 4; r++) {
        // The high nibble of a byte stays in place, where it adds itself to 64.
        constexpr u32 F16_64 = 0x54005400, BITS = 4 + HIGH_WORDS;
        int place = r % 2 * 4;
        u32 bits = with_bits(place ? F16_64 : F16_1024, packed.low[step] >> r / 2 * 8, 0x000f000f << place);
        if (HIGH_WORDS) {
            int first = HIGH_WORDS * (4 * step + r), shift = first % 16 - 4 - place;
            u32 word = packed.high[first / 16];
            bits = with_bits(bits, shift < 0 ? word << -shift : word >> shift, ((1 << HIGH_WORDS) - 1) * 0x00100010 << place);
        }
        u32 centred = sub_f16(bits, (place ? F16_64 : F16_1024) + (0x00010001 << (BITS - 1 + place)));
        u32 affine = packed.scales[2 * block + r % 2];
        a[r] = CODEC == CODEC_Q6 ? mul_f16(centred, both_halves(packed.scales[step], r % 2))
                                 : fma_f16(centred, both_halves(affine, 0), both_halves(affine, 1));
    }
#endif
}

constexpr float BYTE_UNIT = 0x1p-24f;

// For Q8: sums += BYTE_UNIT * (half a chunk) * b, in about half the instructions that `decode`
// would take. A stored byte is its value plus 128, and as an F16 it counts BYTE_UNITs. The tensor
// cores take the 128 off, and the scales are applied to the sums.
DEVICE void multiply_bytes(float (&sums)[4], const Packed& packed, int block, uint4 b) {
#if CODEC == CODEC_Q8
    constexpr u32 MINUS_128 = 0x80808080;
    u32 a[2][4], offset[4] = {MINUS_128, MINUS_128, MINUS_128, MINUS_128};
    UNROLL for (int r = 0; r < 8; r++) a[r / 4][r % 4] = __byte_perm(packed.low[4 * block + r / 2], 0, r % 2 ? 0x4342 : 0x4140);
    float own[4] = {};
    mma(own, offset, b.x, b.y), mma(own, a[0], b.x, b.y);
    mma(own, offset, b.z, b.w), mma(own, a[1], b.z, b.w);
    float2 scales = unpack_f16(packed.scales[block]);
    UNROLL for (int i = 0; i < 4; i++) sums[i] += own[i] * (i < 2 ? scales.x : scales.y);
#endif
}

// Adds a chunk's product with the columns to the sums. `columns` is the lane's address for `load_columns`.
template <bool RAW_BYTES> DEVICE void multiply_chunk(float (&sums)[2][4], const Packed& packed, u32 columns) {
    UNROLL for (int half = 0; half < 2; half++) {
        uint4 b = load_columns(columns + half * CHUNK);
        if (RAW_BYTES) {
            multiply_bytes(sums[half], packed, half, b);
            continue;
        }
        u32 a[4];
        decode(a, packed, 2 * half);
        mma(sums[0], a, b.x, b.y);
        decode(a, packed, 2 * half + 1);
        mma(sums[SECOND_CHAIN], a, b.z, b.w);
    }
}

DEVICE float4 join_chains(const float (&sums)[2][4]) {
    return {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1], sums[0][2] + sums[1][2], sums[0][3] + sums[1][3]};
}
