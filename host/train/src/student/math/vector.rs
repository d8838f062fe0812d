//! Functions without calls or branches, so that loops over them become vector instructions.

use std::f32::consts::LOG2_E;

const LANES: usize = 16;
/// Beyond this, [`exp`] is zero or stops growing. Products of its results then stay clear of the
/// subnormal range, where arithmetic is very slow.
const REACH: f32 = 30.0;

/// Compiles an expression for each instruction set, and runs it with the widest that this CPU has.
/// Only what is inlined into the expression gains from that.
macro_rules! wide {
    ($work:expr) => {
        $crate::student::math::widest(
            #[inline(always)]
            || $work,
        )
    };
}
pub(crate) use wide;

/// What [`wide`] calls.
#[inline(always)]
pub fn widest<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512vl")]
        fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
            work()
        }

        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }

        if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vl") {
            // SAFETY: the CPU has these features.
            return unsafe { with_avx512(work) };
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has this feature.
            return unsafe { with_avx2(work) };
        }
    }
    work()
}

/// `e^x` to F32's precision, within [`REACH`].
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // At 1.5 * 2^23 an F32 has no bits left for a fraction, and its low bits are the whole number.
    const SHIFT: f32 = 12_582_912.0;
    let within = x.clamp(-REACH, REACH);
    let shifted = within * LOG2_E + SHIFT;
    let power = shifted - SHIFT;
    // ln 2 in two parts, the first so short that its product with `power` is exact.
    let rest = within - power * (355.0 / 512.0) + power * 2.121_944_4e-4;
    let high = 1.0 / 24.0 + rest * (1.0 / 120.0 + rest * (1.0 / 720.0 + rest * (1.0 / 5040.0)));
    let series = 1.0 + rest * (1.0 + rest * (0.5 + rest * (1.0 / 6.0 + rest * high)));
    let value = series * f32::from_bits((shifted.to_bits() << 23).wrapping_add(127 << 23));
    if x < -REACH { 0.0 } else { value }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// `ln(1 + e^x)`.
#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    // ln(1 + y) is 2 atanh(z), and z is at most a third.
    let y = exp(-x.abs());
    let z = y / (2.0 + y);
    let square = flushed(z * z);
    let high = 1.0 / 7.0 + square * (1.0 / 9.0 + square * (1.0 / 11.0 + square * (1.0 / 13.0)));
    x.max(0.0) + 2.0 * z * (1.0 + square * (1.0 / 3.0 + square * (0.2 + square * high)))
}

/// Zero in place of a number that is on its way to the subnormal range.
#[inline(always)]
pub fn flushed(x: f32) -> f32 {
    if x.abs() < 1e-18 { 0.0 } else { x }
}

#[inline(always)]
fn reduce(values: &[f32], start: f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for chunk in chunks {
        for (lane, &value) in lanes.iter_mut().zip(chunk) {
            *lane = join(*lane, value);
        }
    }
    lanes.iter().chain(rest).copied().fold(start, join)
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    reduce(values, 0.0, |a, b| a + b)
}

#[inline(always)]
pub fn largest(values: &[f32]) -> f32 {
    reduce(values, f32::NEG_INFINITY, |a, b| if b > a { b } else { a })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_and_softplus_are_as_exact_as_f32_allows() {
        for x in (-2990_i16..2990).map(|step| f32::from(step) / 100.0) {
            let exact = f64::from(x).exp();
            assert!((f64::from(exp(x)) / exact - 1.0).abs() < 5e-7, "exp({x})");
            assert!((f64::from(softplus(x)) / exact.ln_1p() - 1.0).abs() < 1e-6, "softplus({x})");
        }
        assert_eq!((exp(-1e4), softplus(1e4), sigmoid(1e4)), (0.0, 1e4, 1.0));
        assert!(exp(f32::NAN).is_nan());
    }
}
