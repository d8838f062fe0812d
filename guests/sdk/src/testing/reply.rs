//! The fake host's reply format: `<think>REASONING</think>`, and `<call>NAME{ARGUMENTS}</call>`.

use super::imports::import;
use super::model::END;
use super::turn::{Turn, World};
use crate::Token;
use crate::reply::{Call, Section};

pub const MARKERS: [&str; 4] = ["<think>", "</think>", "<call>", "</call>"];

/// What the tokens so far amount to.
pub struct Reading {
    /// The finished ones.
    pub calls: Vec<Call>,
    /// Whether the last token finished one.
    finishes: bool,
    token: Section,
    next: Section,
}

pub fn read(turn: &Turn) -> Reading {
    let model = &turn.host.model;
    let markers = MARKERS.map(|name| model.special(name));
    let (mut calls, mut call, mut finishes) = (Vec::new(), None::<Vec<u8>>, false);
    let (mut last, mut next) = (Section::Markup, Section::Content);
    for &token in &turn.run.tokens {
        (last, finishes) = (Section::Markup, false);
        match markers.iter().position(|&marker| marker == Some(token)) {
            Some(0) => next = Section::Reasoning,
            Some(2) => (next, call) = (Section::Markup, Some(Vec::new())),
            None if token != END => {
                if let Some(call) = &mut call {
                    call.extend(model.spell(&[token]));
                    next = if call.contains(&b'{') { Section::Arguments } else { Section::Markup };
                }
                last = next;
            }
            _ => {
                next = Section::Content;
                let Some(call) = call.take() else { continue };
                let call = String::from_utf8_lossy(&call);
                let (name, arguments) = call.split_at(call.find('{').unwrap_or(call.len()));
                let index = calls.len() as u32;
                calls.push(Call { index, name: name.into(), arguments: arguments.into() });
                finishes = true;
            }
        }
    }
    Reading { calls, finishes, token: last, next }
}

fn finished(turn: &Turn) -> Option<Call> {
    let Reading { mut calls, finishes, .. } = read(turn);
    calls.pop().filter(|_| finishes && turn.logprobs.is_some() && turn.world == World::Controller)
}

pub fn token_section() -> Section {
    import("token-section", World::Controller, |turn| {
        let Reading { token, next, .. } = read(turn);
        let section = if turn.world == World::Searcher { next } else { token };
        Ok(if turn.logprobs.is_some() { section } else { Section::Markup })
    })
}

pub fn next_section() -> Section {
    import("next-section", World::Controller, |turn| {
        Ok(if turn.logprobs.is_some() { read(turn).next } else { Section::Markup })
    })
}

pub fn reasoning_markup() -> Option<(Vec<Token>, Vec<Token>)> {
    import("reasoning-markup", World::Controller, |turn| {
        let [open, close, ..] = MARKERS.map(|name| turn.host.model.special(name));
        Ok(open.zip(close).map(|(open, close)| (vec![open], vec![close])))
    })
}

pub fn review_calls() {
    import("review-calls", World::Controller, |turn| {
        if turn.started {
            return Err("it can only be called in `start`".into());
        }
        if turn.world == World::Searcher {
            return Err("a search sees a token before it is parsed".into());
        }
        turn.reviews_calls = true;
        Ok(())
    });
}

pub fn finished_calls() -> Vec<Call> {
    import("finished-calls", World::Controller, |turn| Ok(finished(turn).into_iter().collect()))
}

pub fn refuse(index: u32, reason: &str) {
    import("refuse", World::Controller, |turn| {
        if !turn.reviews_calls {
            return Err("call `review-calls` in `start` first".into());
        }
        if finished(turn).is_none_or(|call| call.index != index) {
            return Err(format!("this token does not finish call {index}"));
        }
        (turn.run.halted, turn.run.asked, turn.has_refused) = (Some(reason.into()), None, true);
        Ok(())
    });
}
