//! A [`Workspace`] as a safetensors file. `docs/training.md` specifies the format.

use std::collections::HashMap;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use ws_core::{Adapter, Error, MAX_NVIRT, ModelSpec, Result, Workspace, WorkspaceShape};

use crate::Weights;
use crate::bytes::Bytes;

const FORMAT: &str = "ws-host-adapter";
const VERSION: &str = "1";

/// A result whose error does not yet name the file.
type Checked<T> = std::result::Result<T, String>;

/// Reads and checks a file that was made for this model, and refuses one made for another.
pub fn load(path: &Path, base: &Weights) -> Result<Workspace> {
    decode(&Bytes::map(path)?, base).map_err(|cause| Error::invalid(path.display(), cause))
}

/// Writes a file that [`load`] accepts for `base`, replacing any old one atomically. `base_name`
/// appears only in messages.
pub fn save(workspace: &Workspace, path: &Path, base: &Weights, base_name: &str) -> Result<()> {
    let failed =
        |cause: String| Error::Argument(format!("cannot write {}: {cause}", path.display()));
    let bytes = encode(workspace, base, base_name).map_err(failed)?;
    decode(&bytes, base).map_err(failed)?;
    ws_core::files::write_atomically(path, &bytes, 0o666).map_err(|cause| failed(cause.to_string()))
}

/// The metadata that ties an adapter to its base model.
pub fn base_metadata(base: &Weights, base_name: &str) -> [(&'static str, String); 3] {
    [
        ("base_name", base_name.to_owned()),
        ("base_fingerprint", base.fingerprint()),
        ("base_sample", base.sample()),
    ]
}

fn encode(workspace: &Workspace, base: &Weights, base_name: &str) -> Checked<Vec<u8>> {
    let WorkspaceShape { probe_dim, slots, slot_dim, iterations } = workspace.shape;
    let mut sizes = vec![
        ("probe_dim", probe_dim),
        ("slots", slots),
        ("slot_dim", slot_dim),
        ("iterations", iterations),
    ];
    if let Some(adapter) = &workspace.adapter {
        sizes.extend([("nvirt", adapter.nvirt), ("rank", adapter.rank)]);
    }
    let layers: Vec<String> = workspace.layers.iter().map(usize::to_string).collect();
    let texts = [
        ("format", FORMAT.to_owned()),
        ("version", VERSION.to_owned()),
        ("layers", layers.join(",")),
    ];
    let sizes = sizes.into_iter().map(|(key, size)| (key, size.to_string()));
    let metadata = texts.into_iter().chain(base_metadata(base, base_name)).chain(sizes);
    let metadata = metadata.map(|(key, text)| (key.to_owned(), text));

    let mut views = Vec::new();
    for (name, shape, values) in workspace.tensors(&base.spec) {
        let view = TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(values));
        views.push((name, view.map_err(|cause| format!("tensor `{name}`: {cause}"))?));
    }
    safetensors::serialize(views, Some(metadata.collect())).map_err(|cause| cause.to_string())
}

fn decode(bytes: &[u8], base: &Weights) -> Checked<Workspace> {
    let damaged = |cause: safetensors::SafeTensorError| {
        format!("expected an adapter in a whole safetensors file: {cause}")
    };
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
    let file = Reader {
        metadata: header.metadata().clone().unwrap_or_default(),
        tensors: SafeTensors::deserialize(bytes).map_err(damaged)?,
    };
    file.check_identity(base)?;
    let workspace = file.workspace(&base.spec)?;

    let expected = workspace.tensors(&base.spec);
    for (name, shape, _) in &expected {
        let view = file.view(name)?;
        if view.shape() != shape.as_slice() {
            let found = view.shape();
            return Err(format!("tensor `{name}`: expected the shape {shape:?}, found {found:?}"));
        }
    }
    let is_known = |name: &str| expected.iter().any(|(known, ..)| *known == name);
    if let Some(name) = file.tensors.names().into_iter().find(|name| !is_known(name)) {
        return Err(format!("found the unexpected tensor `{name}`"));
    }
    Ok(workspace)
}

struct Reader<'a> {
    metadata: HashMap<String, String>,
    tensors: SafeTensors<'a>,
}

impl<'a> Reader<'a> {
    fn check_identity(&self, base: &Weights) -> Checked<()> {
        if self.text("format") != Ok(FORMAT) {
            return Err(format!("expected an adapter, whose metadata has `format`: `{FORMAT}`"));
        }
        let version = self.text("version")?;
        if version != VERSION {
            return Err(format!("expected an adapter of version {VERSION}, found {version:?}"));
        }
        let (name, theirs) = (self.text("base_name")?, self.text("base_fingerprint")?);
        let ours = base.fingerprint();
        if theirs != ours {
            return Err(format!(
                "this adapter is for another base model, {name} (fingerprint {theirs}); \
                 the loaded model's fingerprint is {ours}"
            ));
        }
        let Ok(sample) = self.text("base_sample") else {
            tracing::warn!(
                base = name,
                "this adapter has no sample of its base model's weights, so it cannot tell that model from a fine-tune of it"
            );
            return Ok(());
        };
        match base.first_changed(sample) {
            Ok(None) => Ok(()),
            Ok(Some(part)) => Err(format!(
                "this adapter is for another base model, {name}; the loaded model differs from it \
                 in {part}, as a fine-tune would"
            )),
            Err(()) => Err("`base_sample`: expected a type and weights for each matrix".into()),
        }
    }

    /// Reads the workspace. The caller checks the tensors' shapes.
    fn workspace(&self, spec: &ModelSpec) -> Checked<Workspace> {
        let shape = WorkspaceShape {
            probe_dim: self.width("probe_dim")?,
            slots: self.size("slots", 16)?,
            slot_dim: self.width("slot_dim")?,
            iterations: self.size("iterations", 4)?,
        };
        Ok(Workspace {
            shape,
            layers: self.layers(spec.layers.len())?,
            probes: self.numbers("probes")?,
            initial: self.numbers("initial")?,
            query: self.numbers("query")?,
            update: self.numbers("update")?,
            update_bias: self.numbers("update_bias")?,
            adapter: self.metadata.contains_key("nvirt").then(|| self.adapter()).transpose()?,
        })
    }

    fn adapter(&self) -> Checked<Adapter> {
        Ok(Adapter {
            nvirt: self.size("nvirt", MAX_NVIRT)?,
            rank: self.size("rank", 16)?,
            mix: self.numbers("mix")?,
            projector: self.numbers("projector")?,
            head_scale: self.numbers("head_scale")?,
            entry_bias: self.numbers("entry_bias")?,
            logit_bias: self.numbers("logit_bias")?,
            delta_in: self.numbers("delta_in")?,
            delta_gate: self.numbers("delta_gate")?,
            delta_gate_bias: self.numbers("delta_gate_bias")?,
            delta_out: self.numbers("delta_out")?,
            layer_gate: self.numbers("layer_gate")?,
        })
    }

    fn text(&self, key: &str) -> Checked<&str> {
        self.metadata.get(key).map(String::as_str).ok_or_else(|| format!("`{key}` is missing"))
    }

    fn size(&self, key: &str, limit: usize) -> Checked<usize> {
        let text = self.text(key)?;
        let size = text.parse::<usize>().ok().filter(|size| (1..=limit).contains(size));
        size.ok_or_else(|| format!("`{key}`: expected 1 to {limit}, found {text:?}"))
    }

    fn width(&self, key: &str) -> Checked<usize> {
        match self.size(key, 512)? {
            width if width.is_multiple_of(2) => Ok(width),
            width => Err(format!("`{key}`: expected an even number, found {width}")),
        }
    }

    fn layers(&self, count: usize) -> Checked<Vec<usize>> {
        let text = self.text("layers")?;
        let layer = |part: &str| part.parse::<usize>().ok().filter(|&layer| layer < count);
        let layers: Option<Vec<usize>> = text.split(',').map(layer).collect();
        layers.filter(|layers| layers.is_sorted_by(|a, b| a < b)).ok_or_else(|| {
            format!("`layers`: expected ascending numbers below {count}, found {text:?}")
        })
    }

    fn view(&self, name: &str) -> Checked<TensorView<'a>> {
        self.tensors.tensor(name).map_err(|_| format!("tensor `{name}` is missing"))
    }

    fn numbers(&self, name: &str) -> Checked<Vec<f32>> {
        let view = self.view(name)?;
        if view.dtype() != Dtype::F32 {
            return Err(format!("tensor `{name}`: expected F32, found {:?}", view.dtype()));
        }
        let (words, _) = view.data().as_chunks::<4>();
        let numbers: Vec<f32> = words.iter().map(|&word| f32::from_le_bytes(word)).collect();
        if let Some(found) = numbers.iter().find(|number| !number.is_finite()) {
            return Err(format!("tensor `{name}`: expected finite numbers, found {found}"));
        }
        Ok(numbers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quantize::Encoder;
    use crate::synth::{self, SynthOptions};
    use crate::{DType, Matrix};

    fn model(dtype: DType, seed: u64) -> Weights {
        synth::weights(&synth::tiny_llama(), &SynthOptions { seed, ..SynthOptions::uniform(dtype) })
    }

    fn quantised(base: &Weights, dtype: DType) -> Weights {
        let mut weights = base.clone();
        weights.quantize(Encoder::new(dtype).unwrap());
        weights
    }

    fn workspace(base: &Weights, shared: bool) -> Workspace {
        let shape = WorkspaceShape { probe_dim: 8, slots: 3, slot_dim: 12, iterations: 2 };
        let plain = Workspace::seeded(base.spec.hidden_size, &[1, 3], shape, 0);
        Workspace { adapter: Some(synth::adapter(&base.spec, &plain, 2, 5, shared, 0)), ..plain }
    }

    /// The error for a file whose header has `from` replaced by `to`, of the same length.
    fn refusal(from: &str, to: &str) -> String {
        let base = model(DType::Q8_0, 0);
        let mut bytes = encode(&workspace(&base, false), &base, "tiny").unwrap();
        let at = bytes.windows(from.len()).position(|part| part == from.as_bytes()).unwrap();
        bytes[at..at + from.len()].copy_from_slice(to.as_bytes());
        decode(&bytes, &base).map(drop).unwrap_err()
    }

    #[test]
    fn a_saved_workspace_loads_unchanged_on_another_quantisation() {
        let base = model(DType::F32, 0);
        let other = quantised(&base, DType::Q4_0);
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("adapter.safetensors");
        let plain = Workspace { adapter: None, ..workspace(&base, true) };
        for saved in [workspace(&base, true), workspace(&base, false), plain] {
            save(&saved, &path, &base, "tiny").unwrap();
            assert!(load(&path, &other).unwrap() == saved);
        }
    }

    #[test]
    fn another_model_of_the_same_shape_is_refused_with_the_right_ones_name() {
        let base = model(DType::Q8_0, 0);
        let bytes = encode(&workspace(&base, true), &base, "the-first").unwrap();
        let error = decode(&bytes, &model(DType::Q8_0, 1)).map(drop).unwrap_err();
        assert!(error.contains("another base model, the-first"), "{error}");
    }

    #[test]
    fn a_fine_tune_is_refused_where_every_quantisation_of_the_base_is_accepted() {
        let base = model(DType::F32, 0);
        let bytes = encode(&workspace(&base, true), &base, "the-first").unwrap();
        for dtype in [DType::F16, DType::BF16, DType::Q8_0, DType::Q4_0, DType::Mxfp4] {
            assert_eq!(decode(&bytes, &quantised(&base, dtype)).map(drop), Ok(()), "{dtype}");
        }
        let mut tuned = base.clone();
        let matrix = &mut tuned.layers[2].output.weight;
        let mut values = vec![0.0; matrix.rows() * matrix.cols()];
        for (index, row) in values.chunks_mut(matrix.cols()).enumerate() {
            matrix.dequantize_row(index, row);
            row.iter_mut().for_each(|weight| *weight *= 1.02);
        }
        *matrix = Matrix::from_f32(matrix.rows(), matrix.cols(), &values);
        let error = decode(&bytes, &tuned).map(drop).unwrap_err();
        assert!(error.contains("the-first") && error.contains("attention of layer 2"), "{error}");
    }

    #[test]
    fn a_bad_header_is_refused_with_its_cause() {
        for (from, to, cause) in [
            (r#""version":"1""#, r#""version":"2""#, "version 1, found \"2\""),
            (r#""layers":"1,3""#, r#""layers":"3,1""#, "ascending"),
            (r#""layers":"1,3""#, r#""layers":"1,4""#, "below 4"),
            (r#""iterations":"2""#, r#""iterations":"9""#, "1 to 4"),
            (r#""rank":"5""#, r#""rank":"4""#, "expected the shape [2, 4, 256]"),
            (r#""mix""#, r#""max""#, "`mix` is missing"),
            (r#""nvirt""#, r#""other""#, "unexpected tensor"),
        ] {
            let error = refusal(from, to);
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_file_that_is_cut_short_or_not_finite_is_refused() {
        let base = model(DType::Q8_0, 0);
        let mut broken = workspace(&base, true);
        broken.query[3] = f32::NAN;
        let bytes = encode(&broken, &base, "tiny").unwrap();
        assert!(decode(&bytes, &base).map(drop).unwrap_err().contains("`query`: expected finite"));
        for len in [0, 7, 100, bytes.len() - 1] {
            assert!(decode(&bytes[..len], &base).map(drop).unwrap_err().contains("whole"));
        }
    }
}
