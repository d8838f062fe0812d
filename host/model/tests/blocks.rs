//! Matrices of every type, through their row methods.

use ws_model::{DType, Matrix, synth};

fn row(matrix: &Matrix, index: usize) -> Vec<f32> {
    let mut weights = vec![0.0; matrix.cols()];
    matrix.dequantize_row(index, &mut weights);
    weights
}

#[test]
fn both_mxfp4_layouts_decode_the_golden_block() {
    let gguf: Vec<u8> = [0x80].into_iter().chain(0x10..=0x1f).collect();
    let hf =
        [&[0x10_u8, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe][..], &[0x11; 8], &[0x80]].concat();
    let positive = [0.0_f32, 1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0];
    let weights = [positive, positive.map(|weight| -weight), [1.0; 8], [1.0; 8]].concat();
    let natural_codes: Vec<u8> = (0..16).chain([1; 16]).collect();
    for (dtype, bytes) in [(DType::Mxfp4, gguf), (DType::Mxfp4Hf, hf)] {
        let matrix = Matrix::from_bytes(dtype, 1, 32, bytes).unwrap();
        assert_eq!(row(&matrix, 0), weights, "{dtype:?}");
        let (mut codes, mut exponents) = (vec![0_u8; 32], [0_u8]);
        matrix.mxfp4_row(0, &mut codes, &mut exponents);
        assert_eq!((&codes, exponents), (&natural_codes, [0x80]), "{dtype:?}");
    }
}

#[test]
fn q5_0_puts_each_fifth_bit_on_its_own_code() {
    for place in 0..32_usize {
        // A scale of 1, one fifth bit, and nibbles of 0.
        let bytes = [&[0x00_u8, 0x3c][..], &(1_u32 << place).to_le_bytes(), &[0; 16]].concat();
        let mut expected = vec![-16.0_f32; 32];
        expected[place] = 0.0;
        assert_eq!(row(&Matrix::from_bytes(DType::Q5_0, 1, 32, bytes).unwrap(), 0), expected);
    }
}

#[test]
fn integer_rows_give_the_weights_of_dequantised_rows() {
    let has_codes = |dtype: &DType| !dtype.is_float() && !dtype.is_mxfp4() && *dtype != DType::Fp8;
    for dtype in DType::ALL.into_iter().filter(has_codes) {
        let cols = dtype.block_len() * 9;
        let matrix = synth::matrix(dtype, 2, cols, 0.1, 1);
        let mut quants = vec![0_i8; cols];
        let (mut scales, mut mins) = (vec![0.0_f32; cols / 16], vec![0.0_f32; cols / 16]);
        matrix.integer_row(1, &mut quants, &mut scales, &mut mins);
        let weights: Vec<f32> =
            (0..cols).map(|i| f32::from(quants[i]) * scales[i / 16] + mins[i / 16]).collect();
        assert_eq!(weights, row(&matrix, 1), "{dtype}");
        assert!(
            matches!(dtype, DType::Q8_0 | DType::Iq4Nl | DType::Iq4Xs)
                || quants.iter().all(|quant| (0..64).contains(quant)),
            "{dtype}"
        );
    }
}

#[test]
fn random_matrices_of_every_type_are_centred_and_have_the_wanted_spread() {
    for dtype in DType::ALL {
        let matrix = synth::matrix(dtype, 128, 1024, 0.03, 5);
        let weights: Vec<f32> = (0..128).flat_map(|index| row(&matrix, index)).collect();
        let count = weights.len() as f32;
        let mean = weights.iter().sum::<f32>() / count;
        let spread = (weights.iter().map(|weight| weight * weight).sum::<f32>() / count).sqrt();
        assert!(mean.abs() < 0.001, "{dtype:?} has mean {mean}");
        assert!((spread / 0.03 - 1.0).abs() < 0.15, "{dtype:?} has spread {spread}");
    }
}

#[test]
fn bytes_that_do_not_fill_a_matrix_are_refused() {
    let short = Matrix::from_bytes(DType::Q8_0, 2, 32, vec![0; 67]).unwrap_err().to_string();
    assert!(short.contains("takes 68 bytes, found 67"), "{short}");
    let ragged = Matrix::from_bytes(DType::Q4K, 1, 32, vec![0; 18]).unwrap_err().to_string();
    assert!(ragged.contains("blocks of 256"), "{ragged}");
}

#[test]
fn type_names_parse_in_any_case() {
    for dtype in DType::ALL.into_iter().filter(|&dtype| dtype != DType::Mxfp4Hf) {
        assert_eq!(dtype.name().to_lowercase().parse::<DType>().unwrap(), dtype);
    }
    assert!("IQ1_S".parse::<DType>().unwrap_err().to_string().contains("expected one of F32"));
}
