// The layouts are those of the PTX manual's "Matrix Fragments" sections.

#include <immintrin.h>

#include <cstring>

#include "block.h"

namespace {

struct Operands {
    float* sums;
    const unsigned* a;
    unsigned b[2];
    int count;
    unsigned long long descriptor;
};

const Operands& of(void* const* lanes, int lane) {
    if (!lanes[lane]) fail("a lane has left before a tensor-core step");
    return *(const Operands*)lanes[lane];
}

// Eight F16 values, two from each of four neighbouring lanes.
template <class Word> __m256 across(int first_lane, Word word) {
    return _mm256_cvtph_ps(_mm_setr_epi32(word(first_lane), word(first_lane + 1), word(first_lane + 2), word(first_lane + 3)));
}

struct Rows {
    __m256 halves[16][2];

    explicit Rows(void* const* lanes) {
        for (int row = 0; row < 16; row++)
            for (int half = 0; half < 2; half++)
                halves[row][half] = across(row % 8 * 4, [&](int lane) { return of(lanes, lane).a[2 * half + row / 8]; });
    }

    // Adds their products with eight columns to each lane's sums from `first` on.
    void multiply(void* const* lanes, const __m256 (&columns)[8][2], int first) const {
        for (int row = 0; row < 16; row++) {
            __m256 terms[8];
            for (int column = 0; column < 8; column++)
                terms[column] = _mm256_fmadd_ps(halves[row][0], columns[column][0], halves[row][1] * columns[column][1]);
            __m256 low = _mm256_hadd_ps(_mm256_hadd_ps(terms[0], terms[1]), _mm256_hadd_ps(terms[2], terms[3]));
            __m256 high = _mm256_hadd_ps(_mm256_hadd_ps(terms[4], terms[5]), _mm256_hadd_ps(terms[6], terms[7]));
            __m256 sums = _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
            for (int column = 0; column < 8; column++)
                of(lanes, row % 8 * 4 + column / 2).sums[first + row / 8 * 2 + column % 2] += sums[column];
        }
    }
};

}  // namespace

void warp_mma(float* sums, const unsigned* a, unsigned b0, unsigned b1) {
    Operands own = {sums, a, {b0, b1}};
    meet_warp(&own, [](void* const* lanes) {
        __m256 columns[8][2];
        for (int column = 0; column < 8; column++)
            for (int half = 0; half < 2; half++) columns[column][half] = across(4 * column, [&](int lane) { return of(lanes, lane).b[half]; });
        Rows(lanes).multiply(lanes, columns, 0);
    });
}

// Each warp of the group does its own 16 rows. Only the swizzle of 128 bytes is known.
void warp_wgmma(float* sums, int count, const unsigned* a, unsigned long long descriptor) {
    if (descriptor >> 62 != 1) fail("a matrix descriptor has another swizzle");
    Operands own = {sums, a, {}, count, descriptor};
    meet_warp(&own, [](void* const* lanes) {
        const Operands& first = of(lanes, 0);
        unsigned start = (first.descriptor & 0x3fff) << 4, stride = (first.descriptor >> 32 & 0x3fff) << 4;
        Rows rows(lanes);
        for (int group = 0; group < first.count / 4; group++) {
            __m256 columns[8][2];
            for (int column = 0; column < 8; column++)
                for (int half = 0; half < 2; half++) {
                    unsigned at = start + group * stride + column * 128 + half * 16;
                    columns[column][half] = _mm256_cvtph_ps(*(const __m128i*)(shared_memory + (at ^ (at >> 7 & 7) << 4)));
                }
            rows.multiply(lanes, columns, 4 * group);
        }
    });
}
