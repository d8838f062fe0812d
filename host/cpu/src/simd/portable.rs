//! Plain arrays, for any CPU. This is also the plainest statement of what each operation does.

use std::array::from_fn;

use bytemuck::cast;
use half::{bf16, f16};

use super::{Kernel, Simd};

type Floats = [f32; 16];
type Ints = [i32; 16];

#[derive(Clone, Copy)]
struct Portable;

pub(super) fn run<K: Kernel>(kernel: K) -> K::Output {
    kernel.run(Portable)
}

#[inline]
fn unpack(a: Ints) -> [u8; 64] {
    cast(a)
}

#[inline]
fn pack(byte: impl FnMut(usize) -> u8) -> Ints {
    cast::<[u8; 64], Ints>(from_fn(byte))
}

/// Defines methods of [`Simd`] that need no `self`.
macro_rules! plain {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty { $($body:tt)* })*) => {$(
        #[inline]
        fn $name(self, $($arg: $type),*) -> $result { $($body)* }
    )*};
}

impl Simd for Portable {
    type Floats = Floats;
    type Ints = Ints;
    const LARGE_TILES: bool = false;
    const BYTE_BIAS: f32 = 0.0;

    plain! {
        fn splat(value: f32) -> Floats { [value; 16] }
        fn load(values: &[f32; 16]) -> Floats { *values }
        fn load_f16(bytes: &[u8; 32]) -> Floats {
            from_fn(|i| f16::from_le_bytes([bytes[2 * i], bytes[2 * i + 1]]).to_f32())
        }
        fn load_bf16(bytes: &[u8; 32]) -> Floats {
            from_fn(|i| bf16::from_le_bytes([bytes[2 * i], bytes[2 * i + 1]]).to_f32())
        }
        fn load_i8(bytes: &[u8; 16]) -> Floats { bytes.map(|byte| f32::from(byte as i8)) }
        fn store(a: Floats) -> [f32; 16] { a }
        fn store_i8(a: Floats) -> [u8; 16] { a.map(|value| (value as i8).cast_unsigned()) }
        fn f16_halves(low: u16, high: u16) -> Floats {
            from_fn(|i| f16::from_bits(if i < 8 { low } else { high }).to_f32())
        }

        fn add(a: Floats, b: Floats) -> Floats { from_fn(|i| a[i] + b[i]) }
        fn sub(a: Floats, b: Floats) -> Floats { from_fn(|i| a[i] - b[i]) }
        fn mul(a: Floats, b: Floats) -> Floats { from_fn(|i| a[i] * b[i]) }
        fn div(a: Floats, b: Floats) -> Floats { from_fn(|i| a[i] / b[i]) }
        fn min(a: Floats, b: Floats) -> Floats {
            from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] })
        }
        fn max(a: Floats, b: Floats) -> Floats {
            from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] })
        }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { from_fn(|i| a[i] * b[i] + c[i]) }
        fn pow2(a: Floats) -> Floats {
            a.map(|power| f32::from_bits(((power + 127.0) as u32) << 23))
        }
        fn sum(a: Floats) -> f32 { a.iter().sum() }
        fn largest(a: Floats) -> f32 { a.into_iter().fold(f32::NEG_INFINITY, f32::max) }

        fn splat_int(value: i32) -> Ints { [value; 16] }
        fn load_bytes(bytes: &[u8; 64]) -> Ints { cast(*bytes) }
        fn join(low: &[u8; 32], high: &[u8; 32]) -> Ints { cast([*low, *high]) }
        fn split_nibbles(a: &[u8; 16], b: &[u8; 16]) -> Ints {
            let split = |half: &[u8; 16]| [half.map(|byte| byte & 15), half.map(|byte| byte >> 4)];
            cast([split(a), split(b)])
        }
        fn adjacent_nibbles(bytes: &[u8; 32]) -> Ints {
            cast(bytes.map(|byte| [byte & 15, byte >> 4]))
        }
        fn field(a: Ints, shifts: [usize; 2], mask: u8) -> Ints {
            from_fn(|i| (a[i] >> shifts[i / 8]) & i32::from_ne_bytes([mask; 4]))
        }
        fn stack(low: Ints, high: Ints) -> Ints { from_fn(|i| low[i] | (high[i] << 4)) }
        fn stack_bits(low: Ints, bits: u64) -> Ints {
            Portable.stack(low, pack(|i| ((bits >> i) & 1) as u8))
        }
        fn look_up(table: &[u8; 16], a: Ints) -> Ints {
            cast(unpack(a).map(|byte| table[usize::from(byte & 15)]))
        }
        fn bias_bytes(a: Ints) -> Ints { a }
        fn dot_codes(sums: Ints, codes: Ints, signed: Ints) -> Ints {
            Portable.dot_bytes(sums, codes, signed)
        }
        fn dot_bytes(sums: Ints, codes: Ints, signed: Ints) -> Ints {
            // Taking bytes out by shifts keeps each lane to itself, which compilers vectorise.
            let byte = |lane: i32, index: u32| (lane << (8 * index)) >> 24;
            let product = |i: usize, index: u32| byte(codes[i], index) * byte(signed[i], index);
            from_fn(|i| sums[i] + product(i, 0) + product(i, 1) + product(i, 2) + product(i, 3))
        }
        fn floats(a: Ints) -> Floats { a.map(|value| value as f32) }
        fn sum_pairs(a: Ints, b: Ints) -> Ints {
            cast::<[Ints; 2], [[i32; 2]; 16]>([a, b]).map(|[even, odd]| even + odd)
        }
        fn zip(a: Ints, b: Ints) -> [Ints; 2] {
            cast::<[[i32; 2]; 16], [Ints; 2]>(from_fn(|i| [a[i], b[i]]))
        }
    }
}
