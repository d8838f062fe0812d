//! A layer's feed-forward half: one block, or a router and its experts.

use ws_core::{Activation, ModelSpec};
use ws_model::Layer;

use super::Projection;
use crate::ops::{activation_terms, choose_experts};
use crate::student::math::{Grid, add_scaled, dot, exp, sigmoid, sum, wide};
use crate::student::parameter::{Kind, Parameter};

struct Expert {
    gate_and_up: Projection,
    down: Projection,
    activation: Activation,
}

struct ExpertTrace {
    input: Grid,
    /// The gate projection, and then the up projection.
    projected: Grid,
    inner: Grid,
}

impl Expert {
    fn forward(&self, input: Grid) -> (Grid, ExpertTrace) {
        let terms = activation_terms(self.activation);
        let projected = self.gate_and_up.forward(input.view());
        let inner = Grid::build(input.rows(), projected.cols / 2, |index, out| {
            wide!({
                let (gates, ups) = projected.row(index).split_at(out.len());
                let (slope, limit, shift) = terms;
                for ((out, &gate), &up) in out.iter_mut().zip(gates).zip(ups) {
                    let gate = gate.min(limit);
                    *out = gate * sigmoid(slope * gate) * (clamped(up, limit) + shift);
                }
            });
        });
        (self.down.forward(inner.view()), ExpertTrace { input, projected, inner })
    }

    fn backward(&mut self, trace: ExpertTrace, to_output: &Grid) -> Grid {
        let terms = activation_terms(self.activation);
        let to_inner = self.down.backward(trace.inner.view(), to_output);
        let mut to_projected = trace.projected;
        to_projected.each_row(|index, row| {
            wide!({
                let (slope, limit, shift) = terms;
                let (gates, ups) = row.split_at_mut(to_inner.cols);
                for ((to_gate, to_up), pull) in gates.iter_mut().zip(ups).zip(to_inner.row(index)) {
                    let (gate, up) = (to_gate.min(limit), clamped(*to_up, limit) + shift);
                    let open = sigmoid(slope * gate);
                    let steepness = open * (1.0 + slope * gate * (1.0 - open));
                    let (by_gate, by_up) = (pull * up * steepness, pull * gate * open);
                    *to_gate = if *to_gate < limit { by_gate } else { 0.0 };
                    *to_up = if to_up.abs() < limit { by_up } else { 0.0 };
                }
            });
        });
        self.gate_and_up.backward(trace.input.view(), &to_projected)
    }

    fn parameters(&mut self) -> impl Iterator<Item = &mut Parameter> {
        self.gate_and_up.parameters().chain(self.down.parameters())
    }
}

/// Unlike `clamp`, it has no assertion to keep a loop from being vectorised.
#[inline(always)]
fn clamped(value: f32, limit: f32) -> f32 {
    if value.abs() > limit { limit.copysign(value) } else { value }
}

pub struct Experts {
    router: Option<Projection>,
    experts: Vec<Expert>,
    active: usize,
}

/// One expert's work for the tokens that chose it.
struct Visit {
    /// Each token, and the expert's share of its output.
    tokens: Vec<(usize, f32)>,
    output: Grid,
    trace: ExpertTrace,
}

pub struct ExpertsTrace(Route);

enum Route {
    Dense(ExpertTrace),
    Routed { input: Grid, logits: Grid, visits: Vec<Option<Visit>> },
}

impl ExpertsTrace {
    /// The router's `[tokens, experts]`, if there is one.
    pub fn logits(&self) -> Option<&Grid> {
        match &self.0 {
            Route::Dense(_) => None,
            Route::Routed { logits, .. } => Some(logits),
        }
    }
}

impl Experts {
    pub fn new(name: &str, spec: &ModelSpec, layer: &Layer) -> Self {
        let expert = |(index, expert): (usize, &ws_model::Expert)| {
            let name = |part: &str| format!("{name}.experts.{index}.{part}");
            let inputs = [&expert.gate, &expert.up];
            Expert {
                gate_and_up: Projection::new(&name("gate_and_up"), Kind::Expert, &inputs),
                down: Projection::new(&name("down"), Kind::Expert, &[&expert.down]),
                activation: spec.activation,
            }
        };
        let router = format!("{name}.router");
        Self {
            router: layer.router.as_ref().map(|own| Projection::new(&router, Kind::Router, &[own])),
            experts: layer.experts.iter().enumerate().map(expert).collect(),
            active: spec.active_experts,
        }
    }

    pub fn store(&self, layer: &mut Layer) {
        if let Some(router) = &self.router {
            router.store(&mut layer.router);
        }
        for (expert, out) in self.experts.iter().zip(&mut layer.experts) {
            expert.gate_and_up.store([&mut out.gate, &mut out.up]);
            expert.down.store([&mut out.down]);
        }
    }

    pub fn parameters(&mut self) -> impl Iterator<Item = &mut Parameter> {
        let experts = self.experts.iter_mut().flat_map(|expert| expert.parameters());
        experts.chain(self.router.iter_mut().flat_map(|router| router.parameters()))
    }

    /// For each expert, the tokens that chose it and its share of each.
    fn route(&self, logits: &Grid) -> Vec<Vec<(usize, f32)>> {
        let mut routes = vec![Vec::new(); self.experts.len()];
        for token in 0..logits.rows() {
            let row = logits.row(token);
            let chosen = choose_experts(row, self.active);
            let odds: Vec<f32> = chosen.iter().map(|&at| exp(row[at] - row[chosen[0]])).collect();
            for (&expert, own) in chosen.iter().zip(&odds) {
                routes[expert].push((token, own / sum(&odds)));
            }
        }
        routes
    }

    pub fn forward(&self, input: Grid) -> (Grid, ExpertsTrace) {
        let Some(router) = &self.router else {
            let (output, trace) = self.experts[0].forward(input);
            return (output, ExpertsTrace(Route::Dense(trace)));
        };
        let logits = router.forward(input.view());
        let (mut total, mut visits) = (Grid::zeros(input.rows(), input.cols), Vec::new());
        for (expert, tokens) in self.experts.iter().zip(self.route(&logits)) {
            if tokens.is_empty() {
                visits.push(None);
                continue;
            }
            let own = Grid::build(tokens.len(), input.cols, |index, row| {
                row.copy_from_slice(input.row(tokens[index].0));
            });
            let (output, trace) = expert.forward(own);
            for (index, &(token, share)) in tokens.iter().enumerate() {
                add_scaled(total.row_mut(token), output.row(index), share);
            }
            visits.push(Some(Visit { tokens, output, trace }));
        }
        (total, ExpertsTrace(Route::Routed { input, logits, visits }))
    }

    /// `to_logits` is what a loss on the router's logits adds to their gradient.
    pub fn backward(
        &mut self,
        trace: ExpertsTrace,
        to_output: &Grid,
        to_logits: Option<Grid>,
    ) -> Grid {
        let (input, visits) = match trace.0 {
            Route::Dense(trace) => return self.experts[0].backward(trace, to_output),
            Route::Routed { input, visits, .. } => (input, visits),
        };
        let mut to_input = Grid::zeros(input.rows(), input.cols);
        // For each token, the mean of its shares' gradients, weighted by the shares.
        let (mut pulls, mut means) = (Vec::new(), vec![0.0_f32; input.rows()]);
        for (column, (expert, visit)) in self.experts.iter_mut().zip(visits).enumerate() {
            let Some(Visit { tokens, output, trace }) = visit else {
                expert.parameters().for_each(|parameter| parameter.gradient.fill(0.0));
                continue;
            };
            let to_own = Grid::build(tokens.len(), input.cols, |index, row| {
                add_scaled(row, to_output.row(tokens[index].0), tokens[index].1);
            });
            let back = expert.backward(trace, &to_own);
            for (index, &(token, share)) in tokens.iter().enumerate() {
                add_scaled(to_input.row_mut(token), back.row(index), 1.0);
                let pull = dot(to_output.row(token), output.row(index));
                means[token] += share * pull;
                pulls.push((token, column, share, pull));
            }
        }
        let count = self.experts.len();
        let mut to_logits = to_logits.unwrap_or_else(|| Grid::zeros(input.rows(), count));
        for (token, column, share, pull) in pulls {
            to_logits.row_mut(token)[column] += share * (pull - means[token]);
        }
        if let Some(router) = &mut self.router {
            to_input.add(&router.backward(input.view(), &to_logits));
        }
        to_input
    }
}
