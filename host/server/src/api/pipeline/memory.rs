//! What a request does with memory: checks what it asks for, and opens a session for each prompt.

use axum::http::HeaderMap;
use ws_memory::Scope;
use ws_runtime::config::extra::{Extra, MemoryOptions};
use ws_runtime::config::{Config, Overflow};
use ws_runtime::recall::{Memories, Session};
use ws_runtime::request::SelectedGuest;
use ws_wasm::{Context, Kind, Registry};

use super::guests::redact_guest_error;
use crate::api::error::{ApiError, guest_param};
use crate::api::middleware::Caller;

/// The namespace that a request's headers name, for clients that cannot send `extra`.
pub fn header_namespace(headers: &HeaderMap) -> Option<String> {
    let name = headers.get("x-memory-namespace")?;
    Some(String::from_utf8_lossy(name.as_bytes()).into_owned())
}

/// One request's use of memory.
pub struct MemoryPlan {
    /// With none, only the request's own evicted text is recalled.
    scope: Option<Scope>,
    options: MemoryOptions,
    /// The memory policy.
    pub policy: SelectedGuest,
}

impl MemoryPlan {
    /// Reads `extra`. None means that the request has no use for memory.
    pub fn plan(
        extra: &Extra,
        caller: &Caller,
        registry: &Registry,
        config: &Config,
    ) -> Result<Option<Self>, ApiError> {
        let asked = extra.memory.clone().unwrap_or_default();
        let options = asked.options(config.memory.top_k);
        let scope = (asked.namespace.map(|name| Scope::new(&caller.owner, &name)).transpose())
            .map_err(|error| ApiError::invalid("extra.memory.namespace", error))?;
        scope.iter().try_for_each(|_| caller.check_store())?;
        let budget = config.retention.virt_kv_max_tokens_per_layer;
        if options.prompt_tokens > budget {
            let problem = format!("expected 0 to {budget}, found {}", options.prompt_tokens);
            return Err(ApiError::invalid("extra.memory.prompt_tokens", problem));
        }
        let plain = !config.hooks.enabled || extra.hooks.is_some_and(|hooks| hooks.off);
        if plain && scope.is_none() {
            return Ok(None);
        }
        if plain && options.recall && options.prompt_tokens == 0 {
            let problem = "latent recall needs hooks; set `prompt_tokens` to recall into the \
                           prompt, or `recall` to false";
            return Err(ApiError::unsupported("extra.memory", problem));
        }
        let policy =
            SelectedGuest::find(Kind::MemoryPolicy, extra.memory_policy.as_ref(), registry, config)
                .map_err(|error| ApiError::from_guest(error, guest_param(Kind::MemoryPolicy)))?;
        let recalls_evicted =
            options.recall && extra.overflow.unwrap_or(config.kv.overflow) == Overflow::Slide;
        Ok((scope.is_some() || recalls_evicted).then_some(Self { scope, options, policy }))
    }

    /// Whether the request names a namespace.
    pub fn is_scoped(&self) -> bool {
        self.scope.is_some()
    }

    /// Opens one prompt's session. It blocks.
    pub fn open(
        &self,
        memories: &Memories,
        context: Context,
        caller: &Caller,
    ) -> Result<Session, ApiError> {
        // A stream's status is sent before its first search.
        if self.is_scoped() && (self.options.recall || self.options.write) {
            memories.check_available().map_err(ApiError::from_memory)?;
        }
        let SelectedGuest { guest, options, .. } = &self.policy;
        Session::open(memories, self.scope.clone(), self.options, guest, options, context)
            .map_err(|error| redact_guest_error(&self.policy, ApiError::from_memory(error), caller))
    }
}
