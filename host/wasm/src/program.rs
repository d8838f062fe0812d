//! A guest's code, validated and ready to instantiate.

use std::sync::OnceLock;

use serde::Serialize;

use crate::call::Facts;
use crate::instance::Instance;
use crate::linked::Linked;
use crate::util::sha256;
use crate::{Error, Kind, Limits};

/// What [`check`] found out about a valid guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Checked {
    /// The WIT world that it implements.
    pub kind: Kind,
    /// The SHA-256 of the file, in hex.
    pub sha256: String,
    /// The interfaces that it imports.
    pub imports: Vec<String>,
}

/// Compiles, links and instantiates a component or a plain module, as loading it would. It blocks.
pub fn check(bytes: &[u8], limits: Limits) -> Result<Checked, Error> {
    let program = Program::load("check", bytes, limits)?;
    let imports = program.linked()?.imports.clone();
    Ok(Checked { kind: program.kind, sha256: program.sha256, imports })
}

/// One version of a guest's code.
pub(crate) struct Program {
    pub kind: Kind,
    pub sha256: String,
    /// A built-in's bytes, compiled on first use. Files are compiled when they are loaded.
    embedded: &'static [u8],
    linked: OnceLock<Result<Linked, Error>>,
}

impl Program {
    pub fn embedded(kind: Kind, bytes: &'static [u8]) -> Self {
        Self { kind, sha256: sha256(bytes), embedded: bytes, linked: OnceLock::new() }
    }

    pub fn is_built_in(&self) -> bool {
        !self.embedded.is_empty()
    }

    /// Compiles a guest and makes a trial instance of it.
    pub fn load(name: &str, bytes: &[u8], limits: Limits) -> Result<Self, Error> {
        if bytes.len() > limits.module_bytes() {
            return Err(Error::Invalid(too_large(bytes.len() as u64, limits)));
        }
        let linked = Linked::new(bytes)?;
        match Instance::new(name.into(), &linked, limits, Facts::default()) {
            // A full instance pool is not the guest's fault.
            Ok(_) | Err(Error::Overloaded(_)) => {}
            Err(Error::Failed { cause, .. }) => return Err(Error::Invalid(cause)),
            Err(error) => return Err(error),
        }
        let kind = linked.kind;
        Ok(Self { kind, sha256: sha256(bytes), embedded: &[], linked: OnceLock::from(Ok(linked)) })
    }

    pub fn linked(&self) -> Result<&Linked, Error> {
        self.linked.get_or_init(|| Linked::new(self.embedded)).as_ref().map_err(Error::clone)
    }
}

pub(crate) fn too_large(found: u64, limits: Limits) -> String {
    let limit = limits.module_mib;
    format!("expected at most {limit} MiB (guests.limits.module_mib), found {found} bytes")
}
