//! Writing a model as a Hugging Face folder of safetensors: BF16, and perhaps MXFP4 experts.
//!
//! [`open`] reads a checkpoint together with its [`Origin`]. [`write_folder`] then saves its
//! weights, or those of its student, without ever holding them all dequantised.

mod config;
mod entry;
mod layout;
mod origin;
mod rope;
mod shards;
mod staging;
mod student;

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use indicatif::DecimalBytes;
use ws_core::files::hf_folder;
use ws_core::{Error, ModelSpec, Result};

use self::entry::Entry;
pub use self::origin::Origin;
use self::staging::StagingDir;
pub use self::staging::check_vacant;
use crate::loaded::Format;
use crate::student::MODEL_CODE;
use crate::{Checkpoint, DType, LoadOptions, Weights};

/// How a folder stores its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// All in BF16.
    Bf16,
    /// The same, except that experts which are all MXFP4 stay so.
    KeepMxfp4,
}

/// Whether the model has routed experts, and all are MXFP4.
pub fn has_mxfp4_experts(weights: &Weights) -> bool {
    weights.layers.iter().all(|layer| {
        let mut parts = layer.experts.iter().flat_map(|own| [&own.gate, &own.up, &own.down]);
        layer.router.is_some()
            && parts.all(|part| matches!(part.weight.dtype(), DType::Mxfp4 | DType::Mxfp4Hf))
    })
}

/// What keeps a model from being exported, and so from PyTorch's trainer and from having a student.
pub(crate) fn obstacle(spec: &ModelSpec) -> Option<String> {
    let traits = spec.family.traits();
    if traits.export_class.is_none() {
        return Some(format!("the architecture {}", traits.model_types[0]));
    }
    let longrope = spec.rope.short.is_some().then_some("longrope");
    spec.untrainable_feature().or(longrope).map(str::to_owned)
}

/// Opens a GGUF file, a Hugging Face folder or a hub id, with its matrices as they are stored.
pub fn open(source: &str) -> Result<(Checkpoint, Origin)> {
    let (checkpoint, format) = Checkpoint::open_with_format(source, &LoadOptions::default())?;
    if let Some(feature) = obstacle(&checkpoint.weights.spec) {
        let feature = format!("model for an export, a student or PyTorch: it has {feature}");
        return Err(Error::unsupported(source, feature));
    }
    let origin = match format {
        Format::Folder(folder) => Origin::of_folder(&folder)?,
        Format::Gguf(rope) => Origin::of_gguf(source, &checkpoint, rope)?,
    };
    Ok((checkpoint, origin))
}

/// Writes `weights`, which have the shape of the origin's model or of its student.
///
/// `out` must be absent or an empty folder, and appears only when it is complete and on disk.
/// `progress` is called with the bytes written and the total, by one thread at a time.
pub fn write_folder(
    out: &Path,
    origin: &Origin,
    weights: &Weights,
    storage: Storage,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<()> {
    let packed = storage == Storage::KeepMxfp4 && has_mxfp4_experts(weights);
    let config = config::for_weights(&origin.config, weights, packed)?;
    let entries = layout::entries(weights, packed);
    let staging = StagingDir::begin(out)?;
    let write = || -> io::Result<()> {
        write_file(&staging.path().join(hf_folder::CONFIG), format!("{config:#}\n").as_bytes())?;
        for (name, bytes) in &origin.files {
            write_file(&staging.path().join(name), bytes)?;
        }
        if weights.spec.student.is_some() {
            for (name, text) in MODEL_CODE {
                write_file(&staging.path().join(name), text.as_bytes())?;
            }
        }
        shards::write(staging.path(), &entries, shards::SHARD_BYTES, progress)?;
        staging.publish()
    };
    write().map_err(|cause| match cause.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            let needed = DecimalBytes(entries.iter().map(Entry::size_bytes).sum());
            Error::write(out, format!("the disk is full; the model needs {needed} of free space"))
        }
        _ => Error::write(out, cause),
    })
}

fn write_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    file.write_all(bytes)?;
    file.sync_all()
}
