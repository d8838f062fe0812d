//! One 16-lane vector interface over several instruction sets, chosen at run time.
//!
//! A [`Kernel`] is written once against [`Simd`] and compiled for each set. That works by inlining:
//! whatever touches a vector must be `#[inline(always)]`, and must not be in a closure, or it is
//! compiled for the baseline CPU and calls each instruction as a function.

/// Defines methods of [`Simd`] whose bodies are intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty { $($body:tt)* })*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> $result {
            // SAFETY: `self` exists only if `detect` found the instructions. Loads and stores go
            // through references to arrays of the size that they move, and need no alignment.
            unsafe { $($body)* }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

use std::f32::consts::LOG2_E;

/// Numbers in a vector.
pub(crate) const LANES: usize = 16;

/// Proof that an instruction set is there, and its operations.
pub(crate) trait Simd: Copy {
    /// 16 F32s.
    type Floats: Copy;
    /// 16 I32s, or 64 bytes.
    type Ints: Copy;
    /// Whether the registers hold 32 vectors, and so larger tiles.
    const LARGE_TILES: bool;
    /// What [`Simd::bias_bytes`] adds.
    const BYTE_BIAS: f32;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; 16]) -> Self::Floats;
    fn load_f16(self, bytes: &[u8; 32]) -> Self::Floats;
    fn load_bf16(self, bytes: &[u8; 32]) -> Self::Floats;
    fn load_i8(self, bytes: &[u8; 16]) -> Self::Floats;
    fn store(self, a: Self::Floats) -> [f32; 16];
    /// The lanes must be whole numbers.
    fn store_i8(self, a: Self::Floats) -> [u8; 16];
    /// Each of two F16s in eight lanes.
    fn f16_halves(self, low: u16, high: u16) -> Self::Floats;

    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `b` if either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `b` if either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// Two to a whole power up to 127; -127 gives zero.
    fn pow2(self, a: Self::Floats) -> Self::Floats;
    fn sum(self, a: Self::Floats) -> f32;
    fn largest(self, a: Self::Floats) -> f32;

    fn splat_int(self, value: i32) -> Self::Ints;
    fn load_bytes(self, bytes: &[u8; 64]) -> Self::Ints;
    fn join(self, low: &[u8; 32], high: &[u8; 32]) -> Self::Ints;
    /// A byte for each nibble: `a`'s low ones, `a`'s high ones, then `b`'s likewise.
    fn split_nibbles(self, a: &[u8; 16], b: &[u8; 16]) -> Self::Ints;
    /// A byte for each nibble, in order, the low one first.
    fn adjacent_nibbles(self, bytes: &[u8; 32]) -> Self::Ints;
    /// `(byte >> shift) & mask`, with one shift for each half of the bytes. The field must lie
    /// within the byte.
    fn field(self, a: Self::Ints, shifts: [usize; 2], mask: u8) -> Self::Ints;
    /// `low | high << 4`, for bytes below 16.
    fn stack(self, low: Self::Ints, high: Self::Ints) -> Self::Ints;
    /// Adds 16 to byte `i`, which is below 16, if bit `i` is set.
    fn stack_bits(self, low: Self::Ints, bits: u64) -> Self::Ints;
    /// `table[byte]`, for bytes below 16.
    fn look_up(self, table: &[u8; 16], a: Self::Ints) -> Self::Ints;
    /// Readies signed bytes for [`Simd::dot_bytes`].
    fn bias_bytes(self, a: Self::Ints) -> Self::Ints;
    /// Adds to each lane its four products of `codes`, below 128, and `signed` bytes above -128.
    fn dot_codes(self, sums: Self::Ints, codes: Self::Ints, signed: Self::Ints) -> Self::Ints;
    /// The same for `codes` from [`Simd::bias_bytes`].
    fn dot_bytes(self, sums: Self::Ints, codes: Self::Ints, signed: Self::Ints) -> Self::Ints;
    fn floats(self, a: Self::Ints) -> Self::Floats;
    /// The sums of neighbouring lanes: `a`'s eight, then `b`'s.
    fn sum_pairs(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// The 32 lanes `a[0], b[0], a[1], b[1]` and so on.
    fn zip(self, a: Self::Ints, b: Self::Ints) -> [Self::Ints; 2];

    /// Up to 16 values, followed by `padding`.
    #[inline(always)]
    fn load_part(self, values: &[f32], padding: f32) -> Self::Floats {
        if let Some(whole) = values.first_chunk::<LANES>() {
            return self.load(whole);
        }
        let mut padded = [padding; LANES];
        padded[..values.len()].copy_from_slice(values);
        self.load(&padded)
    }

    /// Stores up to 16 values.
    #[inline(always)]
    fn store_part(self, a: Self::Floats, out: &mut [f32]) {
        let (values, len) = (self.store(a), out.len());
        if len == LANES {
            out.copy_from_slice(&values);
        } else {
            out.copy_from_slice(&values[..len]);
        }
    }

    /// The nearest whole number, for magnitudes below 2^22.
    #[inline(always)]
    fn round(self, a: Self::Floats) -> Self::Floats {
        // At 1.5 * 2^23 an F32 has no bits left for a fraction.
        let shift = self.splat(12_582_912.0);
        self.sub(self.add(a, shift), shift)
    }

    /// `e^a` to F32's precision. It is zero from -88 down and stops growing at 88.
    #[inline(always)]
    fn exp(self, a: Self::Floats) -> Self::Floats {
        let a = self.min(self.splat(88.0), self.max(self.splat(-88.0), a));
        let power = self.round(self.mul(a, self.splat(LOG2_E)));
        // ln 2 in two parts, the first so short that its product with `power` is exact.
        let rest = self.mul_add(power, self.splat(-355.0 / 512.0), a);
        let rest = self.mul_add(power, self.splat(2.121_944_4e-4), rest);
        let mut series = self.splat(1.0 / 5040.0);
        for factor in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.mul_add(series, rest, self.splat(factor));
        }
        self.mul(series, self.pow2(power))
    }
}

/// Work that can be compiled for any instruction set.
pub(crate) trait Kernel {
    type Output;

    fn run<S: Simd>(self, simd: S) -> Self::Output;
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    Portable,
}

impl Isa {
    /// The fastest first; never empty.
    pub fn available() -> Vec<Self> {
        let found = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Self::Avx2),
            Some(Self::Portable),
        ];
        found.into_iter().flatten().collect()
    }

    pub fn best() -> Self {
        Self::available()[0]
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512-vnni",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            Self::Portable => "portable",
        }
    }

    pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd) => simd.run(kernel),
            Self::Portable => portable::run(kernel),
        }
    }
}

/// Asks for `len` bytes to be brought into the cache. They need not exist.
#[inline(always)]
pub(crate) fn prefetch(start: *const u8, len: usize) {
    for line in 0..len.div_ceil(64) {
        let address = start.wrapping_add(64 * line);
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: Every x86-64 CPU has the instruction, and it faults on no address.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) };
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = address;
    }
}

/// The `N` values from `start` on.
#[inline(always)]
pub(crate) fn array_at<T, const N: usize>(values: &[T], start: usize) -> &[T; N] {
    &values[start..start + N].as_chunks::<N>().0[0]
}
