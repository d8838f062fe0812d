//! Telling whether two checkpoints hold the same model, whatever their formats and quantisations.
//!
//! A hash of the sizes and norms tells models apart. It misses a fine-tune that left the norms
//! alone, as a merged LoRA does, and no hash of the matrices would survive quantisation. So a
//! sample of each matrix is kept as well, and compared within the rounding of the two types.

use half::bf16;

use crate::{DType, Matrix, Weights};

/// Weights sampled from the start of a row.
const SAMPLED: usize = 32;
/// The most weights that share a scale in any type.
const SUPERBLOCK: usize = 256;

impl Weights {
    /// The 64-bit FNV-1a hash of the model's sizes and of its norms' weights rounded to BF16.
    /// Neither the file format nor the quantisation changes these.
    pub fn fingerprint(&self) -> String {
        let spec = &self.spec;
        let sizes = [
            spec.layers.len(),
            spec.hidden_size,
            spec.intermediate_size,
            spec.heads,
            spec.kv_heads,
            spec.head_dim,
            spec.experts,
        ];
        // A student has its teacher's other sizes and its norms.
        let mixers = spec.student.iter().flat_map(|own| own.ranks.into_iter().chain([own.taps]));
        let sizes = sizes.into_iter().chain(mixers).flat_map(|size| (size as u32).to_le_bytes());
        let norms =
            self.layers.iter().flat_map(|layer| [&layer.attention_norm, &layer.expert_norm]);
        let norms = norms.chain([&self.output_norm]).flatten();
        let bytes = sizes.chain(norms.flat_map(|&weight| bf16::from_f32(weight).to_le_bytes()));
        let hash = bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
        });
        format!("{hash:016x}")
    }

    /// For each matrix, `TYPE:WEIGHTS`, with eight hexadecimal digits for each F32; joined by
    /// commas.
    pub(crate) fn sample(&self) -> String {
        let entries = self.sampled_matrices().map(|(_, matrix)| {
            let (weights, _) = sample_of(matrix);
            let digits: String =
                weights.iter().map(|one| format!("{:08x}", one.to_bits())).collect();
            format!("{}:{digits}", matrix.dtype())
        });
        entries.collect::<Vec<_>>().join(",")
    }

    /// Names the first matrix that differs from `sample` by more than quantisation explains. An
    /// error means that `sample` is not what [`Self::sample`] writes for a model of these sizes.
    pub(crate) fn first_changed(&self, sample: &str) -> Result<Option<String>, ()> {
        let mut entries = sample.split(',');
        for (name, matrix) in self.sampled_matrices() {
            let (dtype, theirs) = entries.next().and_then(parse_entry).ok_or(())?;
            let (ours, peak) = sample_of(matrix);
            if theirs.len() != ours.len() {
                return Err(());
            }
            let errors: Vec<f32> = ours.iter().zip(&theirs).map(|(a, b)| a - b).collect();
            let allowed = match [dtype, matrix.dtype()] {
                [DType::BF16, DType::BF16] => 0.0,
                types => types.map(|dtype| rounding(dtype, rms(&ours), peak)).iter().sum(),
            };
            if rms(&errors) > allowed {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    fn sampled_matrices(&self) -> impl Iterator<Item = (String, &Matrix)> {
        let layers = self.layers.iter().enumerate().flat_map(|(index, layer)| {
            let expert = &layer.experts[0];
            let mixer = layer.mixer.inputs().into_iter().chain([&layer.output]);
            let feed_forward = [&expert.gate, &expert.up, &expert.down].into_iter();
            (mixer.map(|linear| ("attention", linear)))
                .chain(feed_forward.map(|linear| ("feed-forward block", linear)))
                .map(move |(part, linear)| (format!("the {part} of layer {index}"), &linear.weight))
        });
        layers.chain([("the head".to_owned(), self.head.as_ref().unwrap_or(&self.embedding))])
    }
}

/// The first weights of the first and the last row, which are the two that GGUF's reordering of
/// rotary pairs leaves in place; and the largest weight that can share a scale with them.
fn sample_of(matrix: &Matrix) -> (Vec<f32>, f32) {
    let (mut sample, mut peak) = (Vec::new(), 0_f32);
    let mut row = vec![0.0; matrix.cols()];
    for index in [0, matrix.rows() - 1] {
        matrix.dequantize_row(index, &mut row);
        sample.extend(row.iter().take(SAMPLED));
        peak = row.iter().take(SUPERBLOCK).fold(peak, |peak, weight| peak.max(weight.abs()));
    }
    (sample, peak)
}

fn parse_entry(entry: &str) -> Option<(DType, Vec<f32>)> {
    let (name, digits) = entry.split_once(':')?;
    let dtype = DType::ALL.into_iter().find(|dtype| dtype.name() == name)?;
    let weight = |at: usize| u32::from_str_radix(digits.get(at..at + 8)?, 16).ok();
    let weights = (0..digits.len()).step_by(8).map(|at| weight(at).map(f32::from_bits));
    Some((dtype, weights.collect::<Option<_>>()?))
}

/// A bound on the root mean square of a type's rounding errors, for weights of that `size` in
/// blocks that reach `peak`. It is a little over half of a block's step, which is twice the usual
/// error.
fn rounding(dtype: DType, size: f32, peak: f32) -> f32 {
    match dtype {
        // A wider float may hold weights that have been through BF16. F16 also loses tiny ones.
        DType::F32 | DType::F16 | DType::BF16 => size / 256.0 + 1e-7,
        DType::Q8_0 => peak / 200.0,
        DType::Q6K => peak / 50.0,
        DType::Q5_0 | DType::Q5_1 | DType::Q5K => peak / 25.0,
        DType::Q4_0 | DType::Q4_1 | DType::Q4K => peak / 12.0,
        DType::Iq4Nl | DType::Iq4Xs => peak / 10.0,
        DType::Mxfp4 | DType::Mxfp4Hf | DType::Q3K => peak / 6.0,
        DType::Iq3S | DType::Iq3Xxs => peak / 5.0,
        DType::Q2K => peak / 2.5,
        DType::Fp8 => size / 16.0,
    }
}

fn rms(values: &[f32]) -> f32 {
    (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt()
}
