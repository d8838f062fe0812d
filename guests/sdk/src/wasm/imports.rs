//! The real host's imports, in the SDK's own types.

use super::base::ws::host::activations;
pub use super::base::ws::host::activations::{
    control_vector, features, layers, lens, prompt_reading, prompt_tokens, reading,
};
pub use super::base::ws::host::decode::{
    allow, ask, bias, draft, force, halt, rewind, temperature, withhold,
};
pub use super::base::ws::host::memory::{recall, remember};
pub use super::base::ws::host::observe::{
    hidden_size, hooked_layers, probe, residual, signal, slots, tokens, top,
};
pub use super::base::ws::host::reply::{reasoning_markup, refuse, review_calls};
pub use super::base::ws::host::request::{asset, encode, note, seed, special, spell, vocab_size};
pub use super::base::ws::host::workspace::{broadcast, gain, offer, retain, steer};
use super::base::ws::host::{reply, request};
use super::branches;
pub use super::branches::{choose, focus, fork, prune, width};
use crate::Message;
use crate::activations::{Change, Edit, Point, Positions, Site};
use crate::branches::Candidate;
use crate::reply::{Call, Section};

fn section(section: reply::Section) -> Section {
    match section {
        reply::Section::Markup => Section::Markup,
        reply::Section::Reasoning => Section::Reasoning,
        reply::Section::Content => Section::Content,
        reply::Section::Arguments => Section::Arguments,
    }
}

pub fn token_section() -> Section {
    section(reply::token_section())
}

pub fn next_section() -> Section {
    section(reply::next_section())
}

pub fn finished_calls() -> Vec<Call> {
    let read = |reply::Call { index, name, arguments }| Call { index, name, arguments };
    reply::finished_calls().into_iter().map(read).collect()
}

pub fn candidates(id: u32, count: u8) -> Vec<Candidate> {
    let read = |branches::Candidate { token, logprob, bias, ends }| Candidate {
        token,
        logprob,
        bias,
        ends,
    };
    branches::candidates(id, count).into_iter().map(read).collect()
}

pub fn messages() -> Vec<Message> {
    let read = |message: request::Message| Message {
        role: message.role(),
        text: message.text(),
        reasoning: message.reasoning(),
        calls: message.calls(),
    };
    request::messages().into_iter().map(read).collect()
}

fn point(Point { layer, site }: Point) -> activations::Point {
    let site = match site {
        Site::AttnOut => activations::Site::AttnOut,
        Site::ResidMid => activations::Site::ResidMid,
        Site::MlpOut => activations::Site::MlpOut,
        Site::ResidPost => activations::Site::ResidPost,
    };
    activations::Point { layer, site }
}

pub fn set_edits(edits: Vec<Edit>) {
    let convert = |Edit { at, positions, change }| activations::Edit {
        at: point(at),
        positions: match positions {
            Positions::Reply => activations::Positions::Reply,
            Positions::All => activations::Positions::All,
            Positions::Only(listed) => activations::Positions::Only(listed),
        },
        change: match change {
            Change::Add(vector) => activations::Change::Add(vector),
            Change::Clamp(direction, value) => activations::Change::Clamp((direction, value)),
            Change::Replace(vector) => activations::Change::Replace(vector),
            Change::Features(sae, values) => activations::Change::Features((sae.asset, values)),
        },
    };
    activations::set_edits(&edits.into_iter().map(convert).collect::<Vec<_>>());
}

pub fn watch(at: Point, direction: Option<&[f32]>, prompt: bool) -> u32 {
    activations::watch(point(at), direction, prompt)
}

pub fn open_sae(asset: &str) -> Result<(Option<Point>, u32), String> {
    let activations::Sae { at, features } = activations::open_sae(asset)?;
    let sites = [Site::AttnOut, Site::ResidMid, Site::MlpOut, Site::ResidPost];
    Ok((at.map(|at| Point { layer: at.layer, site: sites[at.site as usize] }), features))
}
