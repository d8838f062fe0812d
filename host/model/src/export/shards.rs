//! Writes safetensors files. Every piece's offset is known beforehand, so threads write in
//! parallel.

use std::fs::{File, OpenOptions};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rayon::prelude::*;
use serde_json::{Map, json};
use ws_core::files::hf_folder::{INDEX, WEIGHTS};

use super::entry::{Entry, Piece};
use super::write_file;

/// The largest shard, unless a single tensor is larger. File systems serialise writes to one file,
/// so several shards are written faster.
pub(super) const SHARD_BYTES: u64 = 2_000_000_000;

/// A piece and where it goes.
struct Job<'a> {
    piece: &'a Piece,
    path: &'a Path,
    offset: u64,
}

/// Writes one file, or several of at most `limit` bytes and their index.
pub(super) fn write(
    folder: &Path,
    entries: &[Entry],
    limit: u64,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> io::Result<()> {
    let total: u64 = entries.iter().map(Entry::size_bytes).sum();
    progress(0, total);
    let shards = split(entries, limit);
    let names: Vec<String> = match shards.len() {
        1 => vec![WEIGHTS.to_owned()],
        count => (1..=count).map(|at| format!("model-{at:05}-of-{count:05}.safetensors")).collect(),
    };
    let paths: Vec<PathBuf> = names.iter().map(|name| folder.join(name)).collect();
    let mut jobs = Vec::new();
    for (shard, path) in shards.iter().zip(&paths) {
        let header = header(shard);
        File::create_new(path)?.write_all(&header)?;
        let mut offset = header.len() as u64;
        for piece in shard.iter().flat_map(|entry| &entry.pieces) {
            jobs.push(Job { piece, path, offset });
            offset += piece.size_bytes();
        }
    }

    let done = Mutex::new(0_u64);
    jobs.par_iter().try_for_each_init(Vec::new, |buffer, job| -> io::Result<()> {
        let mut file = reopen(job.path)?;
        file.seek(SeekFrom::Start(job.offset))?;
        file.write_all(job.piece.encode(buffer))?;
        let mut done = ws_core::lock(&done);
        *done += job.piece.size_bytes();
        progress(*done, total);
        Ok(())
    })?;
    // After a power cut, a file that was not flushed could load with zeros for weights.
    paths.par_iter().try_for_each(|path| reopen(path)?.sync_all())?;

    if shards.len() > 1 {
        let mut weight_map = Map::new();
        for (shard, name) in shards.iter().zip(&names) {
            weight_map.extend(shard.iter().map(|entry| (entry.name.clone(), json!(name))));
        }
        let index = json!({"metadata": {"total_size": total}, "weight_map": weight_map});
        write_file(&folder.join(INDEX), format!("{index:#}\n").as_bytes())?;
    }
    Ok(())
}

fn reopen(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).open(path)
}

fn split(entries: &[Entry], limit: u64) -> Vec<&[Entry]> {
    let mut shards = Vec::new();
    let (mut first, mut filled) = (0, 0);
    for (index, entry) in entries.iter().enumerate() {
        if index > first && filled + entry.size_bytes() > limit {
            shards.push(&entries[first..index]);
            (first, filled) = (index, 0);
        }
        filled += entry.size_bytes();
    }
    shards.push(&entries[first..]);
    shards
}

/// A file's header, padded so that the data starts on a cache line.
fn header(entries: &[Entry]) -> Vec<u8> {
    let mut table = json!({"__metadata__": {"format": "pt"}});
    let mut start = 0;
    for entry in entries {
        let end = start + entry.size_bytes();
        table[entry.name.as_str()] =
            json!({"dtype": entry.dtype(), "shape": entry.shape, "data_offsets": [start, end]});
        start = end;
    }
    let mut text = table.to_string().into_bytes();
    let prefix = size_of::<u64>();
    text.resize((prefix + text.len()).next_multiple_of(64) - prefix, b' ');
    [(text.len() as u64).to_le_bytes().to_vec(), text].concat()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use half::bf16;
    use safetensors::SafeTensors;
    use serde_json::Value;

    use super::*;
    use crate::Matrix;

    #[test]
    fn tensors_over_the_limit_go_to_several_files_that_the_index_names() {
        let numbers: Vec<f32> = (0..120_u8).map(f32::from).collect();
        let (gate, up) = numbers.split_at(60);
        let (gate, up) = (Matrix::from_f32(20, 3, gate), Matrix::from_f32(20, 3, up));
        let entries = [
            Entry::rows("rows".to_owned(), &[&gate, &up]),
            Entry::values("values".to_owned(), &[2], &numbers[..2]),
            Entry::transposed("stack".to_owned(), vec![vec![gate, up]]),
        ];
        let folder = tempfile::tempdir().unwrap();
        let last = Mutex::new((0, 0));
        let progress = |done: u64, total: u64| *last.lock().unwrap() = (done, total);
        write(folder.path(), &entries, 250, &progress).unwrap();
        assert_eq!(*last.lock().unwrap(), (484, 484));

        let index = fs::read(folder.path().join(INDEX)).unwrap();
        let index: Value = serde_json::from_slice(&index).unwrap();
        let check = |name: &str, shard: usize, shape: &[usize], expected: &[f32]| {
            let file = format!("model-{shard:05}-of-00002.safetensors");
            assert_eq!(index["weight_map"][name], json!(file));
            let bytes = fs::read(folder.path().join(file)).unwrap();
            let tensors = SafeTensors::deserialize(&bytes).unwrap();
            let tensor = tensors.tensor(name).unwrap();
            let expected: Vec<u8> =
                expected.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect();
            assert_eq!((tensor.shape(), tensor.data()), (shape, expected.as_slice()));
        };
        check("rows", 1, &[40, 3], &numbers);
        check("values", 1, &[2], &numbers[..2]);
        let source = |at: usize| numbers[at % 2 * 60 + at % 40 / 2 * 3 + at / 40];
        check("stack", 2, &[1, 3, 40], &(0..120).map(source).collect::<Vec<f32>>());
    }
}
