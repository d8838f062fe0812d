//! A request's `extra`: the guests that it runs under, and what the reply reports about them.

use std::fmt;

use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use ws_memory::Settings;
use ws_memory::time::{self, Timestamp};

use crate::config::{Chain, GuestChoice, Overflow};

/// The `extra` of a request or of a profile. Unknown keys are refused, and null equals absent.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct Extra {
    /// Decide what happens around each token.
    pub controller: Option<Chain>,
    /// Decides how strongly the adapter writes.
    pub gate: Option<GuestChoice>,
    /// Decides what is remembered.
    pub memory_policy: Option<GuestChoice>,
    /// Which hooks run.
    pub hooks: Option<HookOverrides>,
    /// The memory to use.
    pub memory: Option<MemoryOverrides>,
    /// What happens if the prompt or the reply outgrows the context.
    pub overflow: Option<Overflow>,
    /// Whether the reply lists every step.
    pub trace: Option<bool>,
    /// Whether the reply holds a recording of each guest's run.
    pub record: Option<bool>,
}

impl Extra {
    /// An `extra` that sets only the memory's namespace.
    pub fn in_namespace(namespace: String) -> Self {
        let memory =
            Some(MemoryOverrides { namespace: Some(namespace), ..MemoryOverrides::default() });
        Self { memory, ..Self::default() }
    }

    /// Each key, and whether it is set.
    pub fn keys(&self) -> [(&'static str, bool); 8] {
        let Self { controller, gate, memory_policy, hooks, memory, overflow, trace, record } = self;
        [
            ("controller", controller.is_some()),
            ("gate", gate.is_some()),
            ("memory_policy", memory_policy.is_some()),
            ("hooks", hooks.is_some()),
            ("memory", memory.is_some()),
            ("overflow", overflow.is_some()),
            ("trace", *trace == Some(true)),
            ("record", *record == Some(true)),
        ]
    }

    /// Fills what is absent here from a profile. A guest is taken whole, with its options.
    pub fn over(self, profile: Self) -> Self {
        let inherited = |guest| GuestChoice { from_profile: true, ..guest };
        let chain =
            profile.controller.map(|chain| Chain(chain.0.into_iter().map(inherited).collect()));
        Self {
            controller: self.controller.or(chain),
            gate: self.gate.or(profile.gate.map(inherited)),
            memory_policy: self.memory_policy.or(profile.memory_policy.map(inherited)),
            overflow: self.overflow.or(profile.overflow),
            hooks: merged(self.hooks, profile.hooks, HookOverrides::over),
            memory: merged(self.memory, profile.memory, MemoryOverrides::over),
            trace: self.trace.or(profile.trace),
            record: self.record.or(profile.record),
        }
    }
}

fn merged<T>(own: Option<T>, base: Option<T>, over: fn(T, T) -> T) -> Option<T> {
    match (own, base) {
        (Some(own), Some(base)) => Some(over(own, base)),
        (own, base) => own.or(base),
    }
}

/// `extra.hooks`, written as a boolean or as an object of switches.
#[derive(Clone, Copy, Debug, Default)]
pub struct HookOverrides {
    /// Asks for the plain model, with no guest.
    pub off: bool,
    /// The switches, which apply only when hooks are on.
    pub switches: HookSwitches,
}

/// Each replaces the setting of its name under `hooks` in the config.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HookSwitches {
    /// Whether a gate runs.
    pub gate: Option<bool>,
    /// Whether the adapter synthesises virtual KV.
    pub kv_append: Option<bool>,
    /// Whether it adds its delta to the residual.
    pub residual_delta: Option<bool>,
    /// Whether probes update the slots.
    pub probes: Option<bool>,
    /// Entries synthesised in a step.
    pub nvirt: Option<usize>,
}

impl HookOverrides {
    fn over(self, base: Self) -> Self {
        let (own, base) = (self.switches, base.switches);
        let switches = HookSwitches {
            gate: own.gate.or(base.gate),
            kv_append: own.kv_append.or(base.kv_append),
            residual_delta: own.residual_delta.or(base.residual_delta),
            probes: own.probes.or(base.probes),
            nvirt: own.nvirt.or(base.nvirt),
        };
        Self { off: self.off, switches }
    }

    /// The engine's hooks, given those of the config.
    pub fn apply(self, configured: ws_engine::HookConfig) -> ws_engine::HookConfig {
        if self.off {
            return ws_engine::HookConfig::OFF;
        }
        let own = self.switches;
        ws_engine::HookConfig {
            kv_append: own.kv_append.unwrap_or(configured.kv_append),
            residual_delta: own.residual_delta.unwrap_or(configured.residual_delta),
            probes: own.probes.unwrap_or(configured.probes),
            nvirt: own.nvirt.unwrap_or(configured.nvirt),
            ..configured
        }
    }
}

impl<'de> Deserialize<'de> for HookOverrides {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct FlagOrSwitches;

        impl<'de> Visitor<'de> for FlagOrSwitches {
            type Value = HookOverrides;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("a boolean, or an object of switches")
            }

            fn visit_bool<E: de::Error>(self, enabled: bool) -> Result<HookOverrides, E> {
                Ok(HookOverrides { off: !enabled, switches: HookSwitches::default() })
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<HookOverrides, A::Error> {
                let switches = HookSwitches::deserialize(MapAccessDeserializer::new(map))?;
                Ok(HookOverrides { off: false, switches })
            }
        }

        deserializer.deserialize_any(FlagOrSwitches)
    }
}

/// `extra.memory`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct MemoryOverrides {
    /// Without one, only text evicted from the request itself can be recalled.
    pub namespace: Option<String>,
    recall: Option<bool>,
    write: Option<bool>,
    #[serde(default, deserialize_with = "top_k")]
    top_k: Option<usize>,
    prompt_tokens: Option<usize>,
    time: Option<Timestamp>,
}

impl MemoryOverrides {
    fn over(self, base: Self) -> Self {
        Self {
            namespace: self.namespace.or(base.namespace),
            recall: self.recall.or(base.recall),
            write: self.write.or(base.write),
            top_k: self.top_k.or(base.top_k),
            prompt_tokens: self.prompt_tokens.or(base.prompt_tokens),
            time: self.time.or(base.time),
        }
    }

    /// What is asked for, with the config's `top_k` and defaults for the rest.
    pub fn options(&self, top_k: usize) -> MemoryOptions {
        MemoryOptions {
            recall: self.recall.unwrap_or(true),
            write: self.write.unwrap_or(true),
            top_k: self.top_k.unwrap_or(top_k),
            prompt_tokens: self.prompt_tokens.unwrap_or(0),
            time: self.time.map_or_else(time::now, |time| time.0),
        }
    }
}

/// What a request asks of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryOptions {
    /// Whether anything is recalled, by the host or by the controller.
    pub recall: bool,
    /// Whether anything is stored.
    pub write: bool,
    /// The most episodes that one cue recalls.
    pub top_k: usize,
    /// Above 0, the turn's own recall goes into the prompt as text, and takes at most this many
    /// tokens.
    pub prompt_tokens: usize,
    /// When the turn takes place, in seconds since 1970.
    pub time: i64,
}

fn top_k<'de, D: Deserializer<'de>>(from: D) -> Result<Option<usize>, D::Error> {
    match Option::<usize>::deserialize(from)? {
        Some(count) if !(1..=Settings::MAX_TOP_K).contains(&count) => {
            Err(de::Error::custom(format!("expected 1 to {}, found {count}", Settings::MAX_TOP_K)))
        }
        count => Ok(count),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn extra(value: Value) -> Extra {
        serde_json::from_value(value).unwrap()
    }

    #[test]
    fn a_requests_guest_replaces_the_profiles_with_its_options() {
        let profile =
            extra(json!({"controller": {"name": "a", "options": {"x": 1}}, "trace": true}));
        let merged = extra(json!({"controller": "b", "trace": null})).over(profile);
        let controller = &merged.controller.unwrap().0[0];
        assert_eq!((controller.name.as_str(), controller.options.len()), ("b", 0));
        assert_eq!(merged.trace, Some(true));
    }

    #[test]
    fn switches_and_memory_settings_go_over_the_profiles_one_by_one() {
        let profile =
            extra(json!({"hooks": {"nvirt": 2}, "memory": {"namespace": "a", "top_k": 3}}));
        let own = extra(json!({"hooks": {"probes": false}, "memory": {"namespace": "b"}}));
        let merged = own.over(profile);
        let hooks = merged.hooks.unwrap().apply(ws_engine::HookConfig::default());
        assert_eq!((hooks.nvirt, hooks.probes, hooks.kv_append), (2, false, true));
        let memory = merged.memory.unwrap();
        assert_eq!((memory.namespace.as_deref(), memory.options(1).top_k), (Some("b"), 3));
    }

    #[test]
    fn a_misspelt_switch_is_refused_by_name() {
        let error = serde_json::from_value::<Extra>(json!({"hooks": {"probe": true}})).unwrap_err();
        assert!(error.to_string().contains("unknown field `probe`"), "{error}");
    }
}
