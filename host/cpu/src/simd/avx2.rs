//! AVX2 with FMA and F16C: a vector is two registers.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Kernel, Simd};

type Floats = [__m256; 2];
type Ints = [__m256i; 2];

/// Evaluates the body for each register, with each name standing for that half of its pair.
macro_rules! both {
    ($($name:ident),+ => $body:expr) => {
        [{ $(let $name = $name[0];)+ $body }, { $(let $name = $name[1];)+ $body }]
    };
}

/// Folds 16 lanes into one number.
macro_rules! fold {
    ($a:ident, $wide:ident, $narrow:ident) => {{
        let eight = $wide($a[0], $a[1]);
        let four = $narrow(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
        let two = $narrow(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($narrow(two, _mm_movehdup_ps(two)))
    }};
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        found.then_some(Self(()))
    }

    pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn compiled<K: Kernel>(simd: Avx2, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `self` exists only if `detect` found these features.
        unsafe { compiled(self, kernel) }
    }
}

impl Simd for Avx2 {
    type Floats = Floats;
    type Ints = Ints;
    const LARGE_TILES: bool = false;
    const BYTE_BIAS: f32 = 0.0;

    #[inline(always)]
    fn load(self, values: &[f32; 16]) -> Floats {
        cast(*values)
    }

    #[inline(always)]
    fn store(self, a: Floats) -> [f32; 16] {
        cast(a)
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; 64]) -> Ints {
        cast(*bytes)
    }

    #[inline(always)]
    fn join(self, low: &[u8; 32], high: &[u8; 32]) -> Ints {
        [cast(*low), cast(*high)]
    }

    #[inline(always)]
    fn bias_bytes(self, a: Ints) -> Ints {
        a
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { [_mm256_set1_ps(value); 2] }
        fn load_f16(bytes: &[u8; 32]) -> Floats {
            let a: [__m128i; 2] = cast(*bytes);
            both!(a => _mm256_cvtph_ps(a))
        }
        fn load_bf16(bytes: &[u8; 32]) -> Floats {
            let a: [__m128i; 2] = cast(*bytes);
            both!(a => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(a))))
        }
        fn load_i8(bytes: &[u8; 16]) -> Floats {
            let a: [i64; 2] = cast(*bytes);
            both!(a => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(a))))
        }
        fn store_i8(a: Floats) -> [u8; 16] {
            let words = _mm256_packs_epi32(_mm256_cvtps_epi32(a[0]), _mm256_cvtps_epi32(a[1]));
            let ordered: [__m128i; 2] = cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(words));
            cast(_mm_packs_epi16(ordered[0], ordered[1]))
        }
        fn f16_halves(low: u16, high: u16) -> Floats {
            let a = [low as i16, high as i16];
            both!(a => _mm256_cvtph_ps(_mm_set1_epi16(a)))
        }

        fn add(a: Floats, b: Floats) -> Floats { both!(a, b => _mm256_add_ps(a, b)) }
        fn sub(a: Floats, b: Floats) -> Floats { both!(a, b => _mm256_sub_ps(a, b)) }
        fn mul(a: Floats, b: Floats) -> Floats { both!(a, b => _mm256_mul_ps(a, b)) }
        fn div(a: Floats, b: Floats) -> Floats { both!(a, b => _mm256_div_ps(a, b)) }
        fn min(a: Floats, b: Floats) -> Floats { both!(a, b => _mm256_min_ps(a, b)) }
        fn max(a: Floats, b: Floats) -> Floats { both!(a, b => _mm256_max_ps(a, b)) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats {
            both!(a, b, c => _mm256_fmadd_ps(a, b, c))
        }
        fn pow2(a: Floats) -> Floats {
            let a = both!(a => _mm256_add_epi32(_mm256_cvtps_epi32(a), _mm256_set1_epi32(127)));
            both!(a => _mm256_castsi256_ps(_mm256_slli_epi32::<23>(a)))
        }
        fn sum(a: Floats) -> f32 { fold!(a, _mm256_add_ps, _mm_add_ps) }
        fn largest(a: Floats) -> f32 { fold!(a, _mm256_max_ps, _mm_max_ps) }

        fn splat_int(value: i32) -> Ints { [_mm256_set1_epi32(value); 2] }
        fn split_nibbles(a: &[u8; 16], b: &[u8; 16]) -> Ints {
            let a: [__m128i; 2] = [cast(*a), cast(*b)];
            let shifts = _mm256_setr_epi64x(0, 0, 4, 4);
            let a = both!(a => _mm256_srlv_epi64(_mm256_broadcastsi128_si256(a), shifts));
            both!(a => _mm256_and_si256(a, _mm256_set1_epi8(15)))
        }
        fn adjacent_nibbles(bytes: &[u8; 32]) -> Ints {
            let a: [__m128i; 2] = cast(*bytes);
            let a = both!(a => _mm256_cvtepu8_epi16(a));
            let a = both!(a => _mm256_or_si256(a, _mm256_slli_epi16::<4>(a)));
            both!(a => _mm256_and_si256(a, _mm256_set1_epi8(15)))
        }
        fn field(a: Ints, shifts: [usize; 2], mask: u8) -> Ints {
            let a = both!(a, shifts => _mm256_srlv_epi32(a, _mm256_set1_epi32(shifts as i32)));
            both!(a => _mm256_and_si256(a, _mm256_set1_epi8(mask as i8)))
        }
        fn stack(low: Ints, high: Ints) -> Ints {
            both!(low, high => _mm256_or_si256(low, _mm256_slli_epi32::<4>(high)))
        }
        fn stack_bits(low: Ints, bits: u64) -> Ints {
            // Byte `i` takes a copy of byte `i / 8` of the bits, and tests bit `i % 8` of it.
            let ones = 0x0101_0101_0101_0101;
            let source = _mm256_setr_epi64x(0, ones, 2 * ones, 3 * ones);
            let bit = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
            let a = [bits as i32, (bits >> 32) as i32];
            let a = both!(a => _mm256_shuffle_epi8(_mm256_set1_epi32(a), source));
            let a = both!(a => _mm256_cmpeq_epi8(_mm256_and_si256(a, bit), bit));
            both!(low, a => _mm256_or_si256(low, _mm256_and_si256(a, _mm256_set1_epi8(16))))
        }
        fn look_up(table: &[u8; 16], a: Ints) -> Ints {
            let table = _mm256_broadcastsi128_si256(cast(*table));
            both!(a => _mm256_shuffle_epi8(table, a))
        }
        fn dot_codes(sums: Ints, codes: Ints, signed: Ints) -> Ints {
            both!(sums, codes, signed => dot(sums, codes, signed))
        }
        fn dot_bytes(sums: Ints, codes: Ints, signed: Ints) -> Ints {
            // Biased bytes would overflow the 16-bit pair sums, so the sign changes sides instead.
            let signed = both!(codes, signed => _mm256_sign_epi8(signed, codes));
            both!(sums, codes, signed => dot(sums, _mm256_abs_epi8(codes), signed))
        }
        fn floats(a: Ints) -> Floats { both!(a => _mm256_cvtepi32_ps(a)) }
        fn sum_pairs(a: Ints, b: Ints) -> Ints {
            let sums = [_mm256_hadd_epi32(a[0], a[1]), _mm256_hadd_epi32(b[0], b[1])];
            both!(sums => _mm256_permute4x64_epi64::<0b11_01_10_00>(sums))
        }
        fn zip(a: Ints, b: Ints) -> [Ints; 2] { both!(a, b => interleave(a, b)) }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn dot(sums: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
    let pairs = _mm256_maddubs_epi16(unsigned, signed);
    _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
}

#[inline]
#[target_feature(enable = "avx2")]
fn interleave(a: __m256i, b: __m256i) -> Ints {
    let (low, high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    [_mm256_permute2x128_si256::<0x20>(low, high), _mm256_permute2x128_si256::<0x31>(low, high)]
}
