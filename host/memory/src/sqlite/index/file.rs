//! Index files: FAISS's own format, followed by a trailer that FAISS does not read.
//!
//! The trailer holds the episodes' ids, their count, whether the index is a graph (each a
//! little-endian 64-bit number), and the SHA-256 of the file's name and everything before it.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use faiss::Index;
use sha2::{Digest, Sha256};

use super::vectors::VectorIndex;
use crate::Error;

const DIGEST_BYTES: u64 = 32;
/// The count and the kind.
const FOOTER_BYTES: u64 = 16;

/// Replaces the file atomically. It is not synced, since a torn file fails its digest.
pub(super) fn save(vectors: &VectorIndex, path: &Path) -> Result<(), Error> {
    let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(damaged("it has no name"));
    };
    fs::create_dir_all(folder)?;
    let mut temp = tempfile::Builder::new().prefix(name).tempfile_in(folder)?;
    faiss::write_index(&vectors.faiss, utf8(temp.path())?)?;

    let footer = [vectors.ids.len() as i64, i64::from(vectors.is_graph)];
    let trailer: Vec<u8> =
        vectors.ids.iter().chain(&footer).flat_map(|number| number.to_le_bytes()).collect();
    let file = temp.as_file_mut();
    let length = file.seek(SeekFrom::End(0))? + trailer.len() as u64;
    file.write_all(&trailer)?;
    let digest = digest(file, path, length)?;
    file.write_all(&digest)?;
    temp.persist(path).map_err(|failure| failure.error)?;
    Ok(())
}

/// FAISS trusts what it reads, so it sees only a file whose digest is right.
pub(super) fn load(path: &Path) -> Result<VectorIndex, Error> {
    let mut file = File::open(path)?;
    let length = file.metadata()?.len().saturating_sub(DIGEST_BYTES);
    let found = digest(&mut file, path, length)?;
    let mut expected = Vec::new();
    file.read_to_end(&mut expected)?;
    if length < FOOTER_BYTES || found != expected {
        return Err(damaged("its digest is wrong"));
    }

    let footer_at = length - FOOTER_BYTES;
    let footer = numbers(&mut file, footer_at, 2)?;
    let (count, is_graph) = (footer[0] as u64, footer[1] != 0);
    let Some(ids_at) = footer_at.checked_sub(count.saturating_mul(8)) else {
        return Err(damaged("it is too short for its ids"));
    };
    let ids = numbers(&mut file, ids_at, count as usize)?;
    let faiss = faiss::read_index(utf8(path)?)?;
    if faiss.ntotal() != count {
        return Err(damaged("it was replaced while it was read"));
    }
    Ok(VectorIndex { faiss, ids, is_graph })
}

/// Hashes the file's name and its first `length` bytes, and leaves the cursor after them.
fn digest(file: &mut File, path: &Path, length: u64) -> io::Result<Vec<u8>> {
    let name = path.file_name().unwrap_or_default();
    let mut digest = Sha256::new_with_prefix(name.as_encoded_bytes());
    file.rewind()?;
    io::copy(&mut file.take(length), &mut digest)?;
    Ok(digest.finalize().to_vec())
}

fn numbers(file: &mut File, at: u64, count: usize) -> io::Result<Vec<i64>> {
    let mut bytes = vec![[0; 8]; count];
    file.seek(SeekFrom::Start(at))?;
    file.read_exact(bytes.as_flattened_mut())?;
    Ok(bytes.into_iter().map(i64::from_le_bytes).collect())
}

fn utf8(path: &Path) -> Result<&str, Error> {
    path.to_str().ok_or_else(|| damaged("its path is not UTF-8"))
}

fn damaged(reason: &str) -> Error {
    Error::Index(format!("its file cannot be used: {reason}"))
}
