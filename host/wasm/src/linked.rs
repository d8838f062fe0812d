//! Compiles a guest's file and links it against the host's imports.

use std::borrow::Cow;

use wasmtime::component::types::ComponentItem;
use wasmtime::component::{Component, InstancePre};
use wasmtime::{Engine, Module};

use crate::bindings::exports::ws::host::{control, curation, gating, lifecycle, search};
use crate::runtime::Runtime;
use crate::state::State;
use crate::{Error, Kind};

/// How a core module starts. A component has another version after the same magic.
const MODULE_HEADER: &[u8] = b"\0asm\x01\0\0\0";

/// Compiled code, with every name already looked up.
pub(crate) struct Linked {
    pub kind: Kind,
    pub imports: Vec<String>,
    /// The names that it imports from ws:host's interfaces.
    pub functions: Vec<String>,
    pub pre: InstancePre<State>,
    pub lifecycle: lifecycle::GuestIndices,
    pub world: WorldIndices,
}

pub(crate) enum WorldIndices {
    Control(control::GuestIndices),
    Search(search::GuestIndices),
    Gating(gating::GuestIndices),
    Curation(curation::GuestIndices),
}

impl Linked {
    pub fn imports_any(&self, names: &[&str]) -> bool {
        self.functions.iter().any(|function| names.contains(&function.as_str()))
    }

    pub fn new(bytes: &[u8]) -> Result<Self, Error> {
        let Runtime { engine, linker } = Runtime::get()?;
        let component = Component::from_binary(engine, &as_component(engine, bytes)?)
            .map_err(|error| Error::Invalid(format!("it does not compile: {error:#}")))?;
        let shape = component.component_type();
        let imports: Vec<&str> = shape.imports(engine).map(|(name, _)| name).collect();
        let exports: Vec<&str> = shape.exports(engine).map(|(name, _)| name).collect();
        let (kind, searches) = Kind::of(&imports, &exports).map_err(Error::Invalid)?;
        let mut functions = Vec::new();
        for (_, item) in shape.imports(engine).filter(|(name, _)| name.starts_with("ws:host/")) {
            if let ComponentItem::ComponentInstance(interface) = item.ty {
                functions.extend(interface.exports(engine).map(|(name, _)| name.to_owned()));
            }
        }

        let link = || -> wasmtime::Result<Self> {
            let pre = linker.instantiate_pre(&component)?;
            let world = match kind {
                Kind::Controller if searches => {
                    WorldIndices::Search(search::GuestIndices::new(&pre)?)
                }
                Kind::Controller => WorldIndices::Control(control::GuestIndices::new(&pre)?),
                Kind::Gate => WorldIndices::Gating(gating::GuestIndices::new(&pre)?),
                Kind::MemoryPolicy => WorldIndices::Curation(curation::GuestIndices::new(&pre)?),
            };
            let lifecycle = lifecycle::GuestIndices::new(&pre)?;
            let imports = imports.iter().map(|&name| name.to_owned()).collect();
            Ok(Self { kind, imports, functions, pre, lifecycle, world })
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
    // Validate first, because the encoder panics on a truncated file. It also has assertions that a
    // valid module can fail.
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
