//! The fake host's imports, with the real host's checks, messages and default limits.

pub use super::activations::{
    control_vector, features, layers, lens, open_sae, prompt_reading, prompt_tokens, reading,
    set_edits, watch,
};
pub use super::branches::{candidates, choose, focus, fork, prune, width};
pub use super::latent::{broadcast, gain, offer, probe, recall, remember, retain, slots, steer};
pub use super::reply::{
    finished_calls, next_section, reasoning_markup, refuse, review_calls, token_section,
};
use super::turn::{Turn, World, fault, with_turn};
use crate::{Message, Token};

const MAX_WITHHELD: u32 = 256;
const MAX_REWOUND: u32 = 4096;
const MAX_FORCED: usize = 4096;
const MAX_MAGNITUDE: f32 = 1e15;

/// Runs an import that only `world` and richer ones have.
pub(super) fn import<R>(
    name: &str,
    world: World,
    call: impl FnOnce(&mut Turn) -> Result<R, String>,
) -> R {
    let result = with_turn(|turn| {
        if turn.world < world {
            return Err(format!("a {:?} cannot import it", turn.world));
        }
        call(turn)
    });
    result.unwrap_or_else(|message| fault(format!("{name}: {message}")))
}

fn check_tokens(turn: &Turn, tokens: &[Token]) -> Result<(), String> {
    let vocab = turn.host.model.vocab_size();
    match tokens.iter().find(|&&token| token >= vocab) {
        Some(token) => Err(format!("expected a token below {vocab}, found {token}")),
        None => Ok(()),
    }
}

pub(super) fn check_magnitude(value: f32) -> Result<(), String> {
    if value.abs() <= MAX_MAGNITUDE {
        return Ok(());
    }
    Err(format!("expected finite values within ±{MAX_MAGNITUDE:e}, found {value}"))
}

pub(super) fn hooked(turn: &Turn, layer: u32) -> Result<&Vec<f32>, String> {
    turn.host.residuals.get(&layer).ok_or_else(|| {
        format!("expected one of the hooked layers {:?}, found {layer}", turn.host.residuals.keys())
    })
}

fn rewindable(turn: &Turn) -> u32 {
    if turn.logprobs.is_none() || turn.world == World::Searcher {
        return 0;
    }
    ((turn.run.tokens.len() - turn.released) as u32).min(MAX_REWOUND - turn.run.rewound)
}

pub fn messages() -> Vec<Message> {
    with_turn(|turn| turn.host.messages.clone())
}

pub fn vocab_size() -> u32 {
    with_turn(|turn| turn.host.model.vocab_size())
}

pub fn encode(text: &str) -> Vec<Token> {
    with_turn(|turn| turn.host.model.encode(text))
}

pub fn special(name: &str) -> Option<Token> {
    with_turn(|turn| turn.host.model.special(name))
}

pub fn spell(tokens: &[Token]) -> Vec<u8> {
    import("spell", World::MemoryPolicy, |turn| {
        check_tokens(turn, tokens)?;
        Ok(turn.host.model.spell(tokens))
    })
}

pub fn seed() -> u64 {
    with_turn(|turn| turn.host.seed)
}

pub fn asset(name: &str) -> Option<Vec<u8>> {
    with_turn(|turn| turn.host.assets.get(name).cloned())
}

pub fn note(key: &str, json: &str) {
    import("note", World::MemoryPolicy, |turn| {
        let value = serde_json::from_str(json).map_err(|error| error.to_string())?;
        turn.run.notes.push((key.into(), value));
        Ok(())
    });
}

pub fn tokens(first: u32) -> Vec<Token> {
    import("tokens", World::Gate, |turn| {
        Ok(turn.run.tokens.get(first as usize..).unwrap_or_default().to_vec())
    })
}

pub fn top(count: u8) -> Vec<(Token, f32)> {
    import("top", World::Gate, |turn| {
        let mut top: Vec<(Token, f32)> =
            (0..).zip(turn.logprobs.clone().unwrap_or_default()).collect();
        top.sort_by(|a, b| b.1.total_cmp(&a.1));
        top.truncate(count.into());
        Ok(top)
    })
}

pub fn signal(name: &str) -> Option<f32> {
    import("signal", World::Gate, |turn| {
        Ok(match name {
            "withheld" => Some(rewindable(turn) as f32),
            "rewound" => Some(turn.run.rewound as f32),
            _ => turn.host.signals.get(name).copied(),
        })
    })
}

pub fn hooked_layers() -> Vec<u32> {
    import("hooked-layers", World::Gate, |turn| Ok(turn.host.residuals.keys().copied().collect()))
}

pub fn hidden_size() -> u32 {
    import("hidden-size", World::Gate, |turn| Ok(turn.host.hidden_size() as u32))
}

pub fn residual(layer: u32) -> Vec<f32> {
    import("residual", World::Gate, |turn| {
        let values = hooked(turn, layer)?;
        Ok(if turn.logprobs.is_some() { values.clone() } else { Vec::new() })
    })
}

pub fn bias(offsets: &[(Token, f32)]) {
    import("bias", World::Controller, |turn| {
        for &(token, offset) in offsets {
            check_tokens(turn, &[token])?;
            check_magnitude(offset)?;
        }
        turn.bias = offsets.to_vec();
        Ok(())
    });
}

pub fn allow(mask: Option<&[u32]>) {
    import("allow", World::Controller, |turn| {
        turn.mask = mask.map(<[u32]>::to_vec);
        let Some(mask) = &mut turn.mask else { return Ok(()) };
        let vocab = turn.host.model.vocab_size() as usize;
        let words = vocab.div_ceil(32);
        if mask.len() > words {
            return Err(format!("expected at most {words} words, found {}", mask.len()));
        }
        mask.resize(words, 0);
        mask[words - 1] &= u32::MAX >> (words * 32 - vocab);
        if mask.iter().all(|&word| word == 0) {
            return Err("the mask forbids every token".into());
        }
        Ok(())
    });
}

pub fn temperature(value: f32) {
    import("temperature", World::Controller, |turn| {
        if !(0.0..=100.0).contains(&value) {
            return Err(format!("expected 0 to 100, found {value}"));
        }
        turn.run.temperature = Some(value);
        Ok(())
    });
}

pub fn force(tokens: &[Token]) {
    import("force", World::Controller, |turn| {
        check_tokens(turn, tokens)?;
        let queued = turn.forced.len() + tokens.len();
        if queued > MAX_FORCED {
            return Err(format!("expected at most {MAX_FORCED} queued tokens, found {queued}"));
        }
        turn.forced.extend(tokens);
        Ok(())
    });
}

pub fn draft(tokens: &[Token]) {
    import("draft", World::Controller, |turn| check_tokens(turn, tokens));
}

pub fn withhold(count: u32) {
    import("withhold", World::Controller, |turn| {
        if turn.started {
            return Err("it can only be called in `start`".into());
        }
        if count > MAX_WITHHELD {
            return Err(format!("expected at most {MAX_WITHHELD} tokens, found {count}"));
        }
        turn.withheld = count as usize;
        Ok(())
    });
}

pub fn rewind(count: u32) -> u32 {
    import("rewind", World::Controller, |turn| {
        let undone = count.min(rewindable(turn));
        if undone > 0 {
            let kept = turn.run.tokens.len() - undone as usize;
            turn.run.tokens.truncate(kept);
            turn.run.rewound += undone;
            turn.forced.clear();
        }
        Ok(undone)
    })
}

pub fn ask(question: &str) {
    import("ask", World::Controller, |turn| {
        (turn.run.halted, turn.run.asked) = (None, Some(question.into()));
        Ok(())
    });
}

pub fn halt(reason: &str) {
    import("halt", World::Controller, |turn| {
        (turn.run.halted, turn.run.asked) = (Some(reason.into()), None);
        Ok(())
    });
}
