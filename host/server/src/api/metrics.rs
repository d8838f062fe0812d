//! `/metrics`, for Prometheus.

use std::time::Duration;

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use ws_engine::Stats;

use super::Api;
use super::error::ApiError;
use crate::state::ModelState;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// What the routes count. The engine keeps its own counts, which are read at each scrape.
pub struct Metrics {
    requests: Family<[(&'static str, String); 2], Counter>,
    generations: Family<[(&'static str, &'static str); 1], Counter>,
    recalled: Counter,
    remembered: Counter,
    first_token: Histogram,
    duration: Histogram,
}

impl Metrics {
    pub(super) fn new() -> Self {
        let seconds = || Histogram::new(exponential_buckets(0.005, 2.0, 18));
        Self {
            requests: Family::default(),
            generations: Family::default(),
            recalled: Counter::default(),
            remembered: Counter::default(),
            first_token: seconds(),
            duration: seconds(),
        }
    }

    /// Counts a response. `route` is a pattern, so clients cannot make up new series.
    pub fn request(&self, route: &str, status: u16) {
        let labels = [("route", route.to_owned()), ("status", status.to_string())];
        self.requests.get_or_create(&labels).inc();
    }

    /// Times a request's first token.
    pub fn first_token(&self, elapsed: Duration) {
        self.first_token.observe(elapsed.as_secs_f64());
    }

    /// Counts and times a request that the engine accepted.
    pub fn generation(&self, outcome: &'static str, elapsed: Duration) {
        self.generations.get_or_create(&[("outcome", outcome)]).inc();
        self.duration.observe(elapsed.as_secs_f64());
    }

    /// Counts what a request took from memory, and what it stored.
    pub fn memory(&self, recalled: usize, remembered: usize) {
        self.recalled.inc_by(recalled as u64);
        self.remembered.inc_by(remembered as u64);
    }

    fn register(&self, registry: &mut Registry) {
        registry.register("recalled", "Texts recalled for replies", self.recalled.clone());
        registry.register("remembered", "Episodes stored by replies", self.remembered.clone());
        registry.register("http_requests", "Responses by route and status", self.requests.clone());
        registry.register(
            "generations",
            "Generation requests by outcome",
            self.generations.clone(),
        );
        registry.register(
            "first_token_seconds",
            "From arrival to the first token",
            self.first_token.clone(),
        );
        registry.register("generation_seconds", "From arrival to the end", self.duration.clone());
    }
}

fn register_engine(stats: Stats, registry: &mut Registry) {
    for (name, help, value) in [
        ("running_sequences", "Sequences in the batch", stats.running as f64),
        ("queued_sequences", "Sequences waiting for a place", stats.queued as f64),
        ("kv_pages_used", "KV pages held by running sequences", stats.pages_used as f64),
        ("kv_pages", "KV pages in the pools", stats.pages_total as f64),
        ("kv_pressure", "The share of the fuller pool that is held", f64::from(stats.kv_pressure)),
        ("kv_spilled_bytes", "KV that is in host memory", stats.spilled_bytes as f64),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
    for (name, help, value) in [
        ("steps", "Steps run", stats.steps),
        ("preemptions", "Times that a sequence gave up its pages", stats.preemptions),
        ("spills", "Times that KV moved to host memory", stats.spills),
        ("squeezes", "Times that virtual KV shrank to make room", stats.squeezes),
        ("clamps", "Times that a step clamped a sequence's values to F16's range", stats.clamps),
        ("evicted_tokens", "Tokens that ended sequences had evicted", stats.evicted_tokens),
        ("prompt_tokens", "Prompt tokens of admitted sequences", stats.prompt_tokens),
        ("cached_tokens", "Prompt tokens that came from the prefix cache", stats.cached_tokens),
        ("generated_tokens", "Tokens drawn, the rewound ones included", stats.generated_tokens),
        ("guessed_tokens", "Drafted and forced tokens that ran ahead", stats.guessed_tokens),
        ("verified_tokens", "Those of them that saved a step", stats.verified_tokens),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
}

/// `GET /metrics`.
pub(super) async fn scrape(State(api): State<Api>) -> Result<Response, ApiError> {
    let mut registry = Registry::with_prefix("ws_host");
    let ready = ConstGauge::new(i64::from(api.runtime().is_ok()));
    registry.register("ready", "1 while the server takes generation requests", ready);
    api.metrics.register(&mut registry);
    if let ModelState::Ready(runtime) = api.app.model() {
        register_engine(runtime.engine.stats(), &mut registry);
        let interventions = Family::<[(&str, String); 2], Counter>::default();
        for ((guest, action), count) in runtime.engine.interventions() {
            interventions
                .get_or_create(&[("guest", guest), ("action", action.into())])
                .inc_by(count);
        }
        registry.register("interventions", "What required guests did", interventions);
    }
    let mut text = String::new();
    encode(&mut text, &registry).map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], text).into_response())
}
