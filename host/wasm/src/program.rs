//! From a guest's file to code that is ready to instantiate.

use std::borrow::Cow;
use std::sync::OnceLock;

use serde::Serialize;
use sha2::{Digest, Sha256};
use wasmtime::component::{Component, InstancePre};
use wasmtime::{Engine, Module};

use crate::bindings::exports::ws::host::{control, curation, gating, lifecycle};
use crate::instance::Instance;
use crate::runtime::Runtime;
use crate::state::{Facts, State};
use crate::{Error, Kind, Limits};

/// How a core module starts. A component has another version after the same magic.
const MODULE_HEADER: &[u8] = b"\0asm\x01\0\0\0";

/// What [`check`] found out about a valid guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Checked {
    /// Its world.
    pub kind: Kind,
    /// Of the bytes, in hex.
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

pub(crate) fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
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

    /// Compiles a guest and makes a trial instance of it.
    pub fn load(name: &str, bytes: &[u8], limits: Limits) -> Result<Self, Error> {
        if bytes.len() > limits.module_bytes() {
            return Err(Error::Invalid(too_large(bytes.len() as u64, limits)));
        }
        let linked = Linked::new(bytes)?;
        match Instance::new(name.into(), &linked, limits, Facts::default()) {
            // A full pool says nothing against the guest.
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

/// Compiled code, with every name already looked up.
pub(crate) struct Linked {
    pub kind: Kind,
    imports: Vec<String>,
    pub pre: InstancePre<State>,
    pub lifecycle: lifecycle::GuestIndices,
    pub world: WorldIndices,
}

pub(crate) enum WorldIndices {
    Control(control::GuestIndices),
    Gating(gating::GuestIndices),
    Curation(curation::GuestIndices),
}

impl Linked {
    fn new(bytes: &[u8]) -> Result<Self, Error> {
        let Runtime { engine, linker } = Runtime::get()?;
        let component = Component::from_binary(engine, &as_component(engine, bytes)?)
            .map_err(|error| Error::Invalid(format!("it does not compile: {error:#}")))?;
        let shape = component.component_type();
        let imports: Vec<&str> = shape.imports(engine).map(|(name, _)| name).collect();
        let exports: Vec<&str> = shape.exports(engine).map(|(name, _)| name).collect();
        let kind = Kind::of(&imports, &exports).map_err(Error::Invalid)?;

        let link = || -> wasmtime::Result<Self> {
            let pre = linker.instantiate_pre(&component)?;
            let world = match kind {
                Kind::Controller => WorldIndices::Control(control::GuestIndices::new(&pre)?),
                Kind::Gate => WorldIndices::Gating(gating::GuestIndices::new(&pre)?),
                Kind::MemoryPolicy => WorldIndices::Curation(curation::GuestIndices::new(&pre)?),
            };
            let lifecycle = lifecycle::GuestIndices::new(&pre)?;
            let imports = imports.iter().map(|&name| name.to_owned()).collect();
            Ok(Self { kind, imports, pre, lifecycle, world })
        };
        link().map_err(|error| {
            Error::Invalid(format!("expected the {kind} world of ws:host@1.0.0: {error:#}"))
        })
    }
}

/// Wraps a plain module in a component, by the world that its bindings embedded in it.
fn as_component<'a>(engine: &Engine, bytes: &'a [u8]) -> Result<Cow<'a, [u8]>, Error> {
    if !bytes.starts_with(&MODULE_HEADER[..4]) {
        let start = bytes[..bytes.len().min(8)].escape_ascii();
        return Err(Error::Invalid(format!(
            "expected a WebAssembly component or module, found {} bytes that start \"{start}\"",
            bytes.len()
        )));
    }
    if !bytes.starts_with(MODULE_HEADER) {
        return Ok(Cow::Borrowed(bytes));
    }
    let encode = || {
        let encoder = wit_component::ComponentEncoder::default().module(bytes);
        encoder.and_then(|mut encoder| encoder.encode()).map_err(|error| format!("{error:#}"))
    };
    // The encoder panics on a file that is cut short, and asserts much about a whole one.
    let encoded = match Module::validate(engine, bytes) {
        Ok(()) => std::panic::catch_unwind(encode)
            .unwrap_or_else(|_| Err("it cannot be made a component".into())),
        Err(error) => Err(format!("{error:#}")),
    };
    encoded.map(Cow::Owned).map_err(|cause| {
        Error::Invalid(format!(
            "expected a whole module, built for wasm32-unknown-unknown with bindings to \
             ws:host@1.0.0: {cause}"
        ))
    })
}
