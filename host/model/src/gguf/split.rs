//! A GGUF in several files. The first has the metadata, and each has some of the tensors.

use std::path::Path;

use ws_core::files::{Fields, GgufPart};
use ws_core::{Error, Result};

use super::container;
use crate::tensors::Tensors;

const COUNT: &str = "split.count";
/// Counted from 0.
const INDEX: &str = "split.no";
const TENSORS: &str = "split.tensors.count";

/// Reads a whole GGUF, given its only file or any of its parts.
pub(super) fn read(path: &Path) -> Result<(Fields, Tensors)> {
    let (metadata, tensors) = container::read(path)?;
    let Some(count) = metadata.get::<usize>(COUNT)?.filter(|&count| count > 1) else {
        return Ok((metadata, tensors));
    };
    let name = path.file_name().and_then(|name| name.to_str());
    let Some(part) = name.and_then(GgufPart::parse).filter(|part| part.count == count) else {
        let cause = format!(
            "a split GGUF of {count} parts needs names such as NAME-00001-of-{count:05}.gguf"
        );
        return Err(Error::invalid(path.display(), cause));
    };
    let read_part = |number: usize| -> Result<(Fields, Tensors)> {
        let (metadata, tensors) = container::read(&path.with_file_name(part.sibling(number)))?;
        expect(&metadata, COUNT, count)?;
        expect(&metadata, INDEX, number - 1)?;
        Ok((metadata, tensors))
    };
    let (metadata, mut tensors) = read_part(1)?;
    for number in 2..=count {
        tensors.append(read_part(number)?.1)?;
    }
    expect(&metadata, TENSORS, tensors.all().count())?;
    Ok((metadata, tensors))
}

fn expect(metadata: &Fields, key: &str, expected: usize) -> Result<()> {
    let found = metadata.require::<usize>(key)?;
    if found == expected {
        return Ok(());
    }
    let complaint =
        format!("should be {expected}, found {found}: the parts do not belong together");
    Err(metadata.invalid(key, complaint))
}
