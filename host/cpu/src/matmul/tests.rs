use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use ws_core::Activation;
use ws_model::{DType, Linear, Matrix, synth};

use crate::Precision;
use crate::device::Device;

fn random(len: usize, seed: u64) -> Vec<f32> {
    let mut random = StdRng::seed_from_u64(seed);
    (0..len).map(|_| random.random_range(-1.0..1.0)).collect()
}

fn dequantized(matrix: &Matrix) -> Vec<f32> {
    let mut weights = vec![0.0; matrix.rows() * matrix.cols()];
    for (row, out) in weights.chunks_exact_mut(matrix.cols()).enumerate() {
        matrix.dequantize_row(row, out);
    }
    weights
}

/// Checks the error of each token's outputs, as a share of their norm, against a product in F64.
fn assert_product(device: &Device, linear: &Linear, weights: &[f32], input: &[f32], limit: f64) {
    let (rows, cols) = (linear.weight.rows(), linear.weight.cols());
    let [found] = device.project(input, [linear]);
    assert_eq!(found.len(), input.len() / cols * rows);
    for (input, found) in input.chunks(cols).zip(found.chunks(rows)) {
        let (mut error, mut size) = (0.0f64, 0.0f64);
        for (row, weights) in weights.chunks(cols).enumerate() {
            let bias = linear.bias.as_ref().map_or(0.0, |bias| f64::from(bias[row]));
            let terms = weights.iter().zip(input).map(|(&w, &x)| f64::from(w) * f64::from(x));
            let expected = terms.sum::<f64>() + bias;
            error += (f64::from(found[row]) - expected).powi(2);
            size += expected.powi(2);
        }
        let error = (error / size).sqrt();
        assert!(error < limit, "{:?} on {:?} is off by {error}", linear.weight, device.isa);
    }
}

/// 77 rows leave a part of every kernel's tile over, as do these counts of tokens.
fn assert_every_type(precision: Precision, limit: f64) {
    for device in Device::each(precision) {
        for dtype in DType::ALL {
            let weight = synth::matrix(dtype, 77, 512, 0.05, 1);
            let weights = dequantized(&weight);
            let linear = Linear { weight, bias: Some(random(77, 2)) };
            for tokens in [1, 3, 9] {
                assert_product(&device, &linear, &weights, &random(tokens * 512, 3), limit);
            }
        }
    }
}

#[test]
fn fast_products_of_every_type_are_within_one_percent() {
    assert_every_type(Precision::Fast, 0.01);
}

#[test]
fn exact_products_of_every_type_differ_only_by_rounding() {
    assert_every_type(Precision::F32, 1e-5);
}

#[test]
fn activations_that_fit_in_bytes_lose_nothing() {
    // Each 32 are whole numbers that reach 127, at the extremes where 16-bit sums would overflow.
    let extreme = |i: usize| if i % 32 < 6 { 127.0 } else { (i * 37 % 255) as f32 - 127.0 };
    for device in Device::each(Precision::Fast) {
        for dtype in DType::ALL {
            let linear = Linear { weight: synth::matrix(dtype, 40, 256, 0.05, 4), bias: None };
            for tokens in [1, 6] {
                let input: Vec<f32> = (0..tokens * 256).map(extreme).collect();
                assert_product(&device, &linear, &dequantized(&linear.weight), &input, 1e-4);
            }
        }
    }
}

#[test]
fn rows_that_are_not_whole_vectors_are_multiplied_too() {
    for device in Device::each(Precision::Fast) {
        for (dtype, cols) in [(DType::Q8_0, 96), (DType::F16, 20)] {
            let linear = Linear { weight: synth::matrix(dtype, 9, cols, 0.05, 5), bias: None };
            let weights = dequantized(&linear.weight);
            assert_product(&device, &linear, &weights, &random(2 * cols, 6), 0.01);
        }
    }
}

#[test]
fn mxfp4_products_follow_the_formula_in_both_layouts() {
    const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let (rows, cols) = (48, 2880);
    let mut source = StdRng::seed_from_u64(7);
    let (mut weights, mut gguf, mut hf, mut exponents) =
        (Vec::<f32>::new(), Vec::<u8>::new(), Vec::<u8>::new(), Vec::<u8>::new());
    for _ in 0..rows * cols / 32 {
        let exponent: u8 = source.random_range(118..124);
        let codes: Vec<u8> = (0..32).map(|_| source.random_range(0..16)).collect();
        for &code in &codes {
            let size = E2M1[usize::from(code & 7)] * 2.0f32.powi(i32::from(exponent) - 127);
            weights.push(if code < 8 { size } else { -size });
        }
        gguf.push(exponent);
        gguf.extend((0..16usize).map(|i| codes[i] | (codes[i + 16] << 4)));
        hf.extend(codes.chunks(2).map(|pair| pair[0] | (pair[1] << 4)));
        exponents.push(exponent);
    }
    hf.extend(exponents);
    for (dtype, bytes) in [(DType::Mxfp4, gguf), (DType::Mxfp4Hf, hf)] {
        let weight = Matrix::from_bytes(dtype, rows, cols, bytes).unwrap();
        let linear = Linear { weight, bias: None };
        for device in Device::each(Precision::Fast) {
            for tokens in [1, 8] {
                assert_product(&device, &linear, &weights, &random(tokens * cols, 8), 0.01);
            }
        }
    }
}

#[test]
fn a_gated_product_equals_its_two_products_and_their_activation() {
    let activation = Activation::ClampedSwiGlu { alpha: 1.5, limit: 1.0 };
    for device in Device::each(Precision::Fast) {
        for [first, second] in [[DType::Q4K, DType::F16], [DType::BF16, DType::Mxfp4]] {
            let gate = Linear { weight: synth::matrix(first, 333, 512, 0.05, 1), bias: None };
            let bias = Some(random(333, 2));
            let up = Linear { weight: synth::matrix(second, 333, 512, 0.05, 3), bias };
            for (linears, tokens) in [([&gate, &up], 0), ([&gate, &up], 1), ([&up, &gate], 21)] {
                let input = random(tokens * 512, 4);
                let [mut expected, ups] = device.project(&input, linears);
                device.activate(activation, &mut expected, &ups);
                assert_eq!(device.project_gated(&input, linears, activation), expected);
            }
        }
    }
}

#[test]
fn a_nan_in_the_input_survives_rounding() {
    let linear = Linear { weight: synth::matrix(DType::Q8_0, 8, 64, 0.05, 9), bias: None };
    let mut input = random(64, 10);
    input[40] = f32::NAN;
    for device in Device::each(Precision::Fast) {
        let [found] = device.project(&input, [&linear]);
        assert!(found.iter().all(|value| value.is_nan()), "{:?}", device.isa);
    }
}

#[test]
fn a_tokens_product_has_the_same_bits_in_any_batch() {
    for device in [Precision::Fast, Precision::F32].into_iter().flat_map(Device::each) {
        let shapes = DType::ALL.map(|dtype| (dtype, 768));
        for (dtype, cols) in shapes.into_iter().chain([(DType::Q8_0, 96), (DType::F16, 20)]) {
            let weight = synth::matrix(dtype, 77, cols, 0.05, 1);
            let (linear, input) =
                (Linear { weight, bias: Some(random(77, 2)) }, random(9 * cols, 3));
            let in_batches = |size: usize| -> Vec<u32> {
                let products =
                    input.chunks(size * cols).flat_map(|it| device.project(it, [&linear]));
                products.flatten().map(f32::to_bits).collect()
            };
            for size in [2, 5, 9] {
                assert_eq!(in_batches(size), in_batches(1), "{dtype:?} on {:?}", device.isa);
            }
        }
    }
}
