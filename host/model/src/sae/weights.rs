//! An SAE's tensors as F32, from safetensors or from a PyTorch pickle, which is parsed and never run.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use candle_core::pickle::PthTensors;
use candle_core::{DType, Device, Tensor};
use ws_core::{Error, Result};

/// Which axis of a stored matrix counts features.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    FeatureRows,
    FeatureColumns,
}

enum Source {
    Safetensors(HashMap<String, Tensor>),
    Pickle(PthTensors),
}

pub struct Weights {
    path: PathBuf,
    source: Source,
}

/// The error without the backtrace that may follow it.
fn cause(error: candle_core::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().into()
}

impl Weights {
    /// The file is read and not mapped, so that replacing it cannot harm a running server.
    pub fn open(path: &Path) -> Result<Self> {
        let source = match path.extension().is_some_and(|end| end == "pt") {
            true => PthTensors::new(path, None).map(Source::Pickle),
            false => candle_core::safetensors::load(path, &Device::Cpu).map(Source::Safetensors),
        };
        let damaged = |error| {
            let cause = format!("it is cut short, or is not a file of weights: {}", cause(error));
            Error::invalid(path.display(), cause)
        };
        Ok(Self { path: path.into(), source: source.map_err(damaged)? })
    }

    fn invalid(&self, name: &str, complaint: impl Display) -> Error {
        Error::invalid(self.path.display(), format!("tensor `{name}`: {complaint}"))
    }

    fn take(&mut self, name: &str) -> Result<Tensor> {
        let found = match &mut self.source {
            Source::Safetensors(tensors) => Ok(tensors.remove(name)),
            Source::Pickle(tensors) => {
                // The reader allocates whatever a shape says.
                let bytes =
                    self.path.metadata().map_err(|error| Error::io(&self.path, error))?.len();
                let dims =
                    tensors.tensor_infos().get(name).map_or(&[][..], |info| info.layout.dims());
                if dims.iter().fold(1u64, |count, &dim| count.saturating_mul(dim as u64)) > bytes {
                    return Err(self.invalid(name, "it is larger than its file"));
                }
                tensors.get(name)
            }
        };
        found
            .map_err(|error| self.invalid(name, cause(error)))?
            .ok_or_else(|| self.invalid(name, "it is missing"))
    }

    fn values(&self, name: &str, tensor: candle_core::Result<Tensor>) -> Result<Vec<f32>> {
        let values =
            tensor.and_then(|tensor| tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>());
        let values = values.map_err(|error| self.invalid(name, cause(error)))?;
        match values.iter().all(|value| value.is_finite()) {
            true => Ok(values),
            false => Err(self.invalid(name, "it has values that are not finite")),
        }
    }

    /// A scalar is repeated to this length.
    pub fn vector(&mut self, name: &str, length: usize) -> Result<Vec<f32>> {
        let tensor = self.take(name)?;
        if !tensor.dims().is_empty() && tensor.dims() != [length] {
            return Err(self.invalid(
                name,
                format!("expected the shape [{length}], found {:?}", tensor.dims()),
            ));
        }
        self.values(name, tensor.broadcast_as(length))
    }

    /// `[features, hidden]`, and that shape, which must be `expected` if given.
    pub fn matrix(
        &mut self,
        (name, layout): (&str, Layout),
        expected: Option<[usize; 2]>,
    ) -> Result<(Vec<f32>, [usize; 2])> {
        let tensor = self.take(name)?;
        let shape = match *tensor.dims() {
            [rows, columns] if rows > 0 && columns > 0 => {
                if layout == Layout::FeatureRows {
                    [rows, columns]
                } else {
                    [columns, rows]
                }
            }
            ref found => {
                return Err(
                    self.invalid(name, format!("expected a matrix, found the shape {found:?}"))
                );
            }
        };
        if let Some([features, hidden]) = expected.filter(|&expected| expected != shape) {
            let found = tensor.dims();
            return Err(self.invalid(
                name,
                format!(
                    "expected {features} features of width {hidden}, found the shape {found:?}"
                ),
            ));
        }
        let rows = if layout == Layout::FeatureRows { Ok(tensor) } else { tensor.t() };
        Ok((self.values(name, rows)?, shape))
    }
}
