//! Reading the files and paths that users give.

mod fields;
mod gguf_part;
pub mod hf_folder;
mod home;
pub mod json;

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

pub use fields::{Field, Fields, read_text};
pub use gguf_part::GgufPart;
pub use home::{expand_home, path_variable};
use tempfile::Builder;

/// Writes a file whole or not at all, and makes its folder if need be. The temporary file is hidden,
/// so a server that watches the folder never reads it. The umask applies to `mode`.
pub fn write_atomically(path: &Path, bytes: &[u8], mode: u32) -> std::io::Result<()> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path);
    std::fs::create_dir_all(folder)?;
    let mut file = Builder::new().permissions(Permissions::from_mode(mode)).tempfile_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    Ok(file.persist(&path).map(drop)?)
}
