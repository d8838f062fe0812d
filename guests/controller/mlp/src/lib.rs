//! Lets a small network, read from an asset, choose an action at every step.
//!
//! `network.rs` gives the asset's format.

mod network;

use serde::Deserialize;
use ws_guest::{Controller, Result, Tick, decode, memory, observe, request};

use crate::network::{Action, Feature, Network};

/// How many of the reply's last tokens make the cue of a recall.
const CUE_TOKENS: u32 = 32;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    asset: String,
    /// The fewest steps from one recall to the next, since each parks the sequence.
    recall_every: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self { asset: "weights.json".into(), recall_every: 32 }
    }
}

struct Mlp {
    network: Network,
    recall_every: u32,
    next_recall: u32,
    total_entropy: f32,
}

impl Controller for Mlp {
    type Options = Options;

    fn start(Options { asset, recall_every }: Options) -> Result<Self> {
        let network: Network = request::json_asset(&asset)?;
        network.check().map_err(|error| format!("asset `{asset}`: {error}"))?;
        for feature in &network.features {
            if let Feature::Signal(name) = feature {
                observe::signal(name).ok_or_else(|| format!("this host has no signal `{name}`"))?;
            }
        }
        Ok(Self { network, recall_every, next_recall: 0, total_entropy: 0.0 })
    }

    fn step(&mut self, now: Tick) {
        self.total_entropy += now.entropy;
        match self.network.choose(self.inputs(now)) {
            Action::Temperature(value) => decode::temperature(*value),
            Action::Halt(reason) => decode::halt(reason),
            Action::Ask(question) => decode::ask(question),
            Action::Recall if now.step >= self.next_recall => {
                let recent = observe::tokens((now.step + 1).saturating_sub(CUE_TOKENS));
                memory::recall(&String::from_utf8_lossy(&request::spell(&recent)));
                self.next_recall = now.step.saturating_add(self.recall_every);
            }
            Action::Continue | Action::Recall => {}
        }
    }
}

impl Mlp {
    fn inputs(&self, now: Tick) -> Vec<f32> {
        // `top` costs a trip to the device, so it is pulled only if a feature reads it.
        let top = std::cell::LazyCell::new(|| observe::top(2));
        let mut inputs = Vec::new();
        for feature in &self.network.features {
            match feature {
                Feature::Step => inputs.push(now.step as f32),
                Feature::Logprob => inputs.push(now.logprob),
                Feature::Entropy => inputs.push(now.entropy),
                Feature::MeanEntropy => inputs.push(self.total_entropy / (now.step + 1) as f32),
                Feature::TopLogprob => inputs.push(top[0].1),
                Feature::Margin => inputs.push(top[0].1 - top[1].1),
                Feature::Signal(name) => inputs.push(observe::signal(name).unwrap_or_default()),
                Feature::MeanSlot(width) => inputs.extend(mean_slot(usize::from(*width))),
            }
        }
        inputs
    }
}

fn mean_slot(width: usize) -> Vec<f32> {
    let slots = observe::slots();
    let found = slots.first().map_or(0, Vec::len);
    assert!(found == width, "the network expects slots of width {width}, found {found}");
    (0..width)
        .map(|at| slots.iter().map(|slot| slot[at]).sum::<f32>() / slots.len() as f32)
        .collect()
}

ws_guest::export!(controller: Mlp);

#[cfg(test)]
mod tests;
