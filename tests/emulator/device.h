// CUDA's built-ins, and the functions that `compile.py` puts in place of inline PTX.
#pragma once

#include "block.h"

#define __device__
#define __host__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

extern "C" {
float expf(float), exp2f(float), logf(float), log1pf(float), log2f(float), tanhf(float), sqrtf(float), fabsf(float);
float fmaf(float, float, float);
void sincosf(float, float*, float*);
}
#define __expf expf
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline float rsqrtf(float x) { return 1.f / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
template <class A, class B> inline auto min(A a, B b) { return a < b || b != b ? a + B() : b + A(); }
template <class A, class B> inline auto max(A a, B b) { return a > b || b != b ? a + B() : b + A(); }

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline unsigned __vminu2(unsigned a, unsigned b) { return min(a & 0xffff, b & 0xffff) | min(a >> 16, b >> 16) << 16; }
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) { return ((unsigned long)high << 32 | low) << min(shift, 32u) >> 32; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    auto byte = [&](int at) { return unsigned(((unsigned long)high << 32 | low) >> (picks >> 4 * at & 7) * 8 & 0xff) << 8 * at; };
    return byte(0) | byte(1) | byte(2) | byte(3);
}

template <class T> inline T __ldg(const T* from) { return *from; }
template <class T> inline T __ldcg(const T* from) { return *from; }
template <class T, class U> inline T atomicAdd(T* to, U more) { T old = *to; *to += more; return old; }
inline unsigned atomicInc(unsigned* to, unsigned last) { unsigned old = *to; *to = old >= last ? 0 : old + 1; return old; }
inline void __threadfence() {}
inline void __syncthreads() { meet_block(0, 0, false); }
inline int __syncthreads_or(int flag) { return meet_block(0, 0, flag); }

// A kernel's static shared memory is in its own library, and gets addresses around STATIC_SHARED.
constexpr long STATIC_SHARED = 1 << 30;
static char static_anchor;
inline long __cvta_generic_to_shared(const void* pointer) {
    unsigned long offset = (const unsigned char*)pointer - shared_memory;
    return offset <= SHARED_BYTES ? offset : (const char*)pointer - &static_anchor + STATIC_SHARED;
}

namespace ptx {

template <class T> struct Lane {
    T value, result;
    unsigned source;
};

// Gives each lane `pick(lanes, its number)`.
template <class T, class Pick> inline T exchange(T value, unsigned source, Pick) {
    Lane<T> own = {value, value, source};
    meet_warp(&own, [](void* const* brought) {
        auto lanes = (Lane<T>* const*)brought;
        for (int lane = 0; lane < 32; lane++)
            if (lanes[lane]) lanes[lane]->result = Pick()(lanes, lane);
    });
    return own.result;
}

// Gives each lane `join(its own value, what the lanes before gave, a lane's value, that lane)`.
template <class Join> inline unsigned fold(unsigned value, unsigned start, Join) {
    return exchange(value, start, [](auto lanes, int own) {
        unsigned result = lanes[own]->source;
        for (int lane = 0; lane < 32; lane++)
            if (lanes[lane]) result = Join()(lanes[own]->value, result, lanes[lane]->value, lane);
        return result;
    });
}

template <class T> inline T* shared(unsigned address) {
    return (T*)(address <= SHARED_BYTES ? (long)shared_memory + address : (long)&static_anchor + address - STATIC_SHARED);
}

inline float2 widen(unsigned bits) {
    return {__builtin_bit_cast(_Float16, (unsigned short)bits), __builtin_bit_cast(_Float16, (unsigned short)(bits >> 16))};
}
inline unsigned narrow(float low, float high) {
    return __builtin_bit_cast(unsigned short, (_Float16)low) | (unsigned)__builtin_bit_cast(unsigned short, (_Float16)high) << 16;
}
inline float saturate(float x) { return x > 65504.f ? 65504.f : x < -65504.f ? -65504.f : x; }
inline unsigned fma(unsigned a, unsigned b, unsigned c) {
    return narrow(widen(a).x * widen(b).x + widen(c).x, widen(a).y * widen(b).y + widen(c).y);
}

inline uint4 load_matrices(unsigned address) {
    if (address % 16) fail("a row for ldmatrix is misaligned");
    return exchange(uint4{}, address, [](auto lanes, int lane) {
        auto word = [&](int matrix) { return shared<unsigned>(lanes[8 * matrix + lane / 4]->source)[lane % 4]; };
        return uint4{word(0), word(1), word(2), word(3)};
    });
}

struct MBarrier {
    unsigned char expected, missing, phase;
    int bytes;

    void settle(int arrivals, int more_bytes) {
        missing -= arrivals, bytes += more_bytes;
        if (!missing && !bytes) missing = expected, phase ^= 1;
    }
};

inline void copy_bulk(unsigned to, const void* from, unsigned bytes, unsigned barrier) {
    if ((to | (unsigned long)from | bytes) % 16) fail("a bulk copy is misaligned");
    __builtin_memcpy(shared<char>(to), from, bytes);
    shared<MBarrier>(barrier)->settle(0, -(int)bytes);
}

template <class Args> inline void call(void (*kernel)(Args, unsigned long long*), void** parameters) {
    kernel(*(const Args*)parameters[0], nullptr);
}
template <class Args> constexpr unsigned long size_of_arguments(void (*)(Args, unsigned long long*)) { return sizeof(Args); }

}  // namespace ptx

inline void __syncwarp() { meet_warp(&threadIdx, [](void* const*) {}); }
template <class T> inline T __shfl_sync(unsigned, T value, unsigned source) {
    return ptx::exchange(value, source % 32, [](auto lanes, int lane) {
        if (!lanes[lanes[lane]->source]) fail("a shuffle reads a lane that has left");
        return lanes[lanes[lane]->source]->value;
    });
}
template <class T> inline T __shfl_xor_sync(unsigned mask, T value, unsigned step) { return __shfl_sync(mask, value, threadIdx.x ^ step); }
inline unsigned __ballot_sync(unsigned, bool flag) {
    return ptx::fold(flag, 0, [](unsigned, unsigned bits, unsigned other, int lane) { return bits | other << lane; });
}
inline unsigned __match_any_sync(unsigned, unsigned value) {
    return ptx::fold(value, 0, [](unsigned own, unsigned bits, unsigned other, int lane) { return bits | unsigned(own == other) << lane; });
}
inline unsigned __reduce_max_sync(unsigned, unsigned value) {
    return ptx::fold(value, 0, [](unsigned, unsigned most, unsigned other, int) { return max(most, other); });
}
inline unsigned __reduce_min_sync(unsigned, unsigned value) {
    return ptx::fold(value, ~0u, [](unsigned, unsigned least, unsigned other, int) { return min(least, other); });
}
