//! AVX-512 with VNNI: a vector is one register.

use std::arch::x86_64::*;

use super::{Kernel, Simd};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        found.then_some(Self(()))
    }

    pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn compiled<K: Kernel>(simd: Avx512, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `self` exists only if `detect` found these features.
        unsafe { compiled(self, kernel) }
    }
}

impl Simd for Avx512 {
    type Floats = __m512;
    type Ints = __m512i;
    const LARGE_TILES: bool = true;
    const BYTE_BIAS: f32 = 128.0;

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load(values: &[f32; 16]) -> __m512 { _mm512_loadu_ps(values.as_ptr()) }
        fn load_f16(bytes: &[u8; 32]) -> __m512 {
            _mm512_cvtph_ps(_mm256_loadu_si256(bytes.as_ptr().cast()))
        }
        fn load_bf16(bytes: &[u8; 32]) -> __m512 {
            let wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(bytes.as_ptr().cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide))
        }
        fn load_i8(bytes: &[u8; 16]) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes.as_ptr().cast())))
        }
        fn store(a: __m512) -> [f32; 16] {
            let mut values = [0.0f32; 16];
            _mm512_storeu_ps(values.as_mut_ptr(), a);
            values
        }
        fn store_i8(a: __m512) -> [u8; 16] {
            bytemuck::cast(_mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(a)))
        }
        fn f16_halves(low: u16, high: u16) -> __m512 {
            let (low, high) = (_mm_set1_epi16(low as i16), _mm_set1_epi16(high as i16));
            _mm512_cvtph_ps(_mm256_set_m128i(high, low))
        }

        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn pow2(a: __m512) -> __m512 {
            let biased = _mm512_add_epi32(_mm512_cvtps_epi32(a), _mm512_set1_epi32(127));
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(biased))
        }
        fn sum(a: __m512) -> f32 { _mm512_reduce_add_ps(a) }
        fn largest(a: __m512) -> f32 { _mm512_reduce_max_ps(a) }

        fn splat_int(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        fn load_bytes(bytes: &[u8; 64]) -> __m512i { _mm512_loadu_si512(bytes.as_ptr().cast()) }
        fn join(low: &[u8; 32], high: &[u8; 32]) -> __m512i {
            let low = _mm512_castsi256_si512(_mm256_loadu_si256(low.as_ptr().cast()));
            _mm512_inserti64x4::<1>(low, _mm256_loadu_si256(high.as_ptr().cast()))
        }
        fn split_nibbles(a: &[u8; 16], b: &[u8; 16]) -> __m512i {
            let a = _mm512_broadcast_i32x4(_mm_loadu_si128(a.as_ptr().cast()));
            let both = _mm512_mask_broadcast_i32x4(a, 0xff00, _mm_loadu_si128(b.as_ptr().cast()));
            let shifted = _mm512_srlv_epi64(both, _mm512_setr_epi64(0, 0, 4, 4, 0, 0, 4, 4));
            _mm512_and_si512(shifted, _mm512_set1_epi8(15))
        }
        fn adjacent_nibbles(bytes: &[u8; 32]) -> __m512i {
            let wide = _mm512_cvtepu8_epi16(_mm256_loadu_si256(bytes.as_ptr().cast()));
            let spread = _mm512_or_si512(wide, _mm512_slli_epi16::<4>(wide));
            _mm512_and_si512(spread, _mm512_set1_epi8(15))
        }
        fn field(a: __m512i, shifts: [usize; 2], mask: u8) -> __m512i {
            let low = _mm512_set1_epi32(shifts[0] as i32);
            let shifts = _mm512_mask_set1_epi32(low, 0xff00, shifts[1] as i32);
            _mm512_and_si512(_mm512_srlv_epi32(a, shifts), _mm512_set1_epi8(mask as i8))
        }
        fn stack(low: __m512i, high: __m512i) -> __m512i {
            _mm512_or_si512(low, _mm512_slli_epi32::<4>(high))
        }
        fn stack_bits(low: __m512i, bits: u64) -> __m512i {
            _mm512_mask_add_epi8(low, bits, low, _mm512_set1_epi8(16))
        }
        fn look_up(table: &[u8; 16], a: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), a)
        }
        fn bias_bytes(a: __m512i) -> __m512i { _mm512_xor_si512(a, _mm512_set1_epi8(i8::MIN)) }
        fn dot_codes(sums: __m512i, codes: __m512i, signed: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sums, codes, signed)
        }
        fn dot_bytes(sums: __m512i, codes: __m512i, signed: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sums, codes, signed)
        }
        fn floats(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn sum_pairs(a: __m512i, b: __m512i) -> __m512i {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            _mm512_add_epi32(_mm512_permutex2var_epi32(a, even, b), _mm512_permutex2var_epi32(a, odd, b))
        }
        fn zip(a: __m512i, b: __m512i) -> [__m512i; 2] {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_epi32(a, low, b), _mm512_permutex2var_epi32(a, high, b)]
        }
    }
}
