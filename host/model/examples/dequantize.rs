//! `dequantize FILE.gguf TENSOR` writes a tensor to stdout as little-endian F32, row after row.

use std::error::Error;
use std::io::{BufWriter, Write, stdout};
use std::process::ExitCode;

fn run() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [file, tensor] = arguments.as_slice() else {
        return Err("usage: dequantize FILE.gguf TENSOR".into());
    };
    let matrix = ws_model::read_gguf_tensor(file, tensor)?;
    let mut weights = vec![0.0_f32; matrix.cols()];
    let mut out = BufWriter::new(stdout().lock());
    for row in 0..matrix.rows() {
        matrix.dequantize_row(row, &mut weights);
        for weight in &weights {
            out.write_all(&weight.to_le_bytes())?;
        }
    }
    Ok(out.flush()?)
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
