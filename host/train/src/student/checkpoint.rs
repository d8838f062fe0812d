//! A distillation's state, as one file that is replaced whole.
//!
//! The file is [`MAGIC`], a `u32` version, a `u64` length, that many bytes of JSON ([`Header`]),
//! and then three runs of F32 for each tensor that the header lists: its values and its two
//! moments. All numbers are little-endian.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Log;
use super::parameter::Parameter;

const MAGIC: [u8; 8] = *b"WSDISTIL";
const VERSION: u32 = 1;
/// Numbers that are converted at once.
const RUN: usize = 1 << 16;

#[derive(Serialize, Deserialize)]
pub struct Header {
    /// For each flag that decides the results, its value or a digest of what it names.
    pub identity: Map<String, Value>,
    pub log: Log,
    /// The name and length of each tensor that is free.
    pub tensors: Vec<(String, usize)>,
}

/// What [`Header::tensors`] holds for these.
pub fn inventory(parameters: &[&mut Parameter]) -> Vec<(String, usize)> {
    parameters.iter().map(|parameter| (parameter.name.clone(), parameter.values.len())).collect()
}

/// Whatever stops this, `path` is either as it was or complete.
pub fn write(path: &Path, header: &Header, parameters: &[&mut Parameter]) -> io::Result<()> {
    let draft = path.with_added_extension("part");
    let written = fill(&draft, header, parameters).and_then(|()| std::fs::rename(&draft, path));
    if written.is_err() {
        // The draft may never have been made.
        let _ = std::fs::remove_file(&draft);
    }
    written
}

fn fill(path: &Path, header: &Header, parameters: &[&mut Parameter]) -> io::Result<()> {
    let (mut file, json) = (BufWriter::new(File::create(path)?), serde_json::to_vec(header)?);
    file.write_all(&MAGIC)?;
    file.write_all(&VERSION.to_le_bytes())?;
    file.write_all(&(json.len() as u64).to_le_bytes())?;
    file.write_all(&json)?;
    for parameter in parameters {
        let tensors = std::iter::once(&parameter.values).chain(&parameter.moments);
        for run in tensors.flat_map(|tensor| tensor.chunks(RUN)) {
            let bytes: Vec<[u8; 4]> = run.iter().map(|value| value.to_le_bytes()).collect();
            file.write_all(bytes.as_flattened())?;
        }
    }
    file.flush()?;
    file.get_ref().sync_all()
}

/// A file whose header has been read.
pub struct Reader(BufReader<File>);

impl Reader {
    pub fn open(path: &Path) -> io::Result<(Header, Self)> {
        let mut reader = Self(BufReader::new(File::open(path)?));
        if reader.bytes::<8>()? != MAGIC {
            return Err(io::Error::other("it is not a checkpoint of a distillation"));
        }
        let found = u32::from_le_bytes(reader.bytes()?);
        if found != VERSION {
            return Err(io::Error::other(format!(
                "expected format version {VERSION}, found {found}"
            )));
        }
        let len = u64::from_le_bytes(reader.bytes()?);
        let header: Header = serde_json::from_reader(reader.0.by_ref().take(len))?;
        Ok((header, reader))
    }

    fn bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Fills the parameters that the header lists.
    pub fn read(mut self, parameters: Vec<&mut Parameter>) -> io::Result<()> {
        let mut bytes = vec![[0_u8; 4]; RUN];
        for parameter in parameters {
            let tensors = std::iter::once(&mut parameter.values).chain(&mut parameter.moments);
            for run in tensors.flat_map(|tensor| tensor.chunks_mut(RUN)) {
                self.0.read_exact(bytes[..run.len()].as_flattened_mut())?;
                for (value, bytes) in run.iter_mut().zip(&bytes) {
                    *value = f32::from_le_bytes(*bytes);
                }
            }
        }
        Ok(())
    }
}
