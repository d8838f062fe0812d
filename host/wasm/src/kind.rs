//! The three kinds of guest, and how a component's interfaces tell which one it is.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A world of `wit/ws-host.wit`. A `searcher` counts as a controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// Decides what happens around each token.
    Controller,
    /// Decides how strongly the adapter writes.
    Gate,
    /// Decides what is remembered and recalled.
    MemoryPolicy,
}

/// Each world's kind, the interface that only it exports, and those that it may import.
const WORLDS: [(Kind, &str, &[&str]); 4] = [
    (Kind::Controller, "control", SEARCHER_IMPORTS.split_last().unwrap().1),
    (Kind::Controller, "search", &SEARCHER_IMPORTS),
    (Kind::Gate, "gating", &["types", "request", "observe"]),
    (Kind::MemoryPolicy, "curation", &["types", "request", "episodes"]),
];
const SEARCHER_IMPORTS: [&str; 9] = [
    "types",
    "request",
    "observe",
    "decode",
    "workspace",
    "memory",
    "reply",
    "activations",
    "branches",
];

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 3] = [Self::Controller, Self::Gate, Self::MemoryPolicy];

    /// The world's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Controller => "controller",
            Self::Gate => "gate",
            Self::MemoryPolicy => "memory-policy",
        }
    }

    /// The kind of a component with these imports and exports, and whether it is a searcher; or what
    /// was expected of it.
    pub(crate) fn of(imports: &[&str], exports: &[&str]) -> Result<(Self, bool), String> {
        let foreign = |name: &&&str| name.starts_with("ws:host/") && interface(name).is_none();
        if let Some(name) = exports.iter().chain(imports).find(foreign) {
            return Err(format!("expected version 1.x of ws:host, found `{name}`"));
        }
        let exported = |wanted| exports.iter().any(|name| interface(name) == Some(wanted));
        let mut worlds = WORLDS.into_iter().filter(|world| exported(world.1));
        let (Some((kind, export, powers)), None, true) =
            (worlds.next(), worlds.next(), exported("lifecycle"))
        else {
            let found = if exports.is_empty() { "no exports".into() } else { exports.join(", ") };
            return Err(format!(
                "expected a controller, gate or memory-policy of ws:host@1.0.0, which exports \
                 `lifecycle` and one of `control`, `search`, `gating` and `curation`; found {found}"
            ));
        };
        let allowed = |name: &str| {
            name.starts_with("wasi:") || interface(name).is_some_and(|name| powers.contains(&name))
        };
        match imports.iter().find(|name| !allowed(name)) {
            None => Ok((kind, export == "search")),
            Some(name) => Err(format!(
                "expected a {kind} to import only WASI 0.2 and ws:host's {}; found `{name}`",
                powers.join(", ")
            )),
        }
    }
}

/// `control` for `ws:host/control@1.0.0`; none for another package or major version.
fn interface(name: &str) -> Option<&str> {
    let (interface, version) = name.strip_prefix("ws:host/")?.split_once('@')?;
    version.starts_with("1.").then_some(interface)
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::Kind;

    const GATE: [&str; 2] = ["ws:host/lifecycle@1.0.0", "ws:host/gating@1.0.0"];

    #[test]
    fn exports_tell_the_world() {
        let imports = ["ws:host/observe@1.0.0", "wasi:cli/stderr@0.2.0"];
        assert_eq!(Kind::of(&imports, &GATE), Ok((Kind::Gate, false)));
    }

    #[test]
    fn a_gate_may_not_import_the_powers_of_a_controller() {
        let error = Kind::of(&["ws:host/decode@1.0.0"], &GATE).unwrap_err();
        assert!(error.contains("expected a gate") && error.contains("ws:host/decode"), "{error}");
    }

    #[test]
    fn another_major_version_is_named() {
        let error = Kind::of(&[], &["ws:host/control@2.0.0"]).unwrap_err();
        assert_eq!(error, "expected version 1.x of ws:host, found `ws:host/control@2.0.0`");
    }

    #[test]
    fn a_component_of_two_worlds_is_refused() {
        let error = Kind::of(&[], &[GATE[0], GATE[1], "ws:host/control@1.0.0"]).unwrap_err();
        assert!(error.contains("one of `control`"), "{error}");
    }
}
