//! FP8 blocks: an F32 scale, then 32 E4M3 numbers.

/// Each E4M3 byte's value. The two bytes that mean NaN are refused at load.
static VALUES: [f32; 256] = {
    let mut values = [0.0_f32; 256];
    let mut code = 0_usize;
    while code < 128 {
        let (exponent, mantissa) = (code >> 3, code & 7);
        let steps = if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) };
        values[code] = steps as f32 / 512.0;
        values[code + 128] = -values[code];
        code += 1;
    }
    values
};

pub(super) fn dequantize(bytes: &[u8], out: &mut [f32]) {
    for (block, out) in bytes.as_chunks::<36>().0.iter().zip(out.as_chunks_mut::<32>().0) {
        let scale = f32::from_le_bytes([block[0], block[1], block[2], block[3]]);
        for (weight, &code) in out.iter_mut().zip(&block[4..]) {
            *weight = VALUES[usize::from(code)] * scale;
        }
    }
}
