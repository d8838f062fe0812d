//! Imports answered from a recording.
//!
//! Decisions must be the recorded ones, in order. Reads may differ, as far as their answers follow
//! from what was recorded.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use serde::Serialize;
use ws_core::policy::Fault;
use ws_core::{Site, Token, lock};

use crate::Recording;
use crate::activations::ActivationCall;
use crate::assets::Assets;
use crate::call::{Call, Export, Imports, Value};
use crate::exact::{Float, Hex};
use crate::recording::{Entry, Exchange};

/// Why a call to the guest did not go as recorded.
pub(crate) enum Mismatch {
    /// The recorded decision, and the one made in its place.
    Changed(Box<Call>, Call),
    Missing(Call),
    Extra(Call),
    Unanswered(Call),
}

/// Where an asset that a replayed guest read came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum AssetOrigin {
    /// The recording, since the guest has no assets installed.
    Recorded,
    /// The guests folder, where it is as recorded.
    Installed,
    /// The guests folder, where it has changed or is missing.
    Changed,
}

type Answer = Result<Value, String>;

#[derive(Default)]
pub(crate) struct Player {
    /// Answers that hold for the whole run, by their call's JSON.
    constants: HashMap<String, Answer>,
    spellings: BTreeMap<Token, Hex>,
    /// Installed assets, which replace the recorded ones.
    assets: Option<Arc<Assets>>,
    pub assets_read: BTreeMap<String, AssetOrigin>,
    /// Each call of `watch`, by the id of its readout: the recorded guest's, and this one's.
    recorded_watches: Vec<ActivationCall>,
    watches: Vec<ActivationCall>,
    /// The reply so far, rebuilt from ticks and rewinds.
    tokens: Vec<Token>,
    /// A searcher gets no ticks to rebuild it from.
    is_search: bool,
    /// The recorded imports of the call in progress. The fields below belong to that call too.
    imports: Vec<Exchange>,
    /// The index after the last decision that matched.
    next: usize,
    rewinds: usize,
    /// How often a searcher has moved its focus.
    moves: usize,
    mismatch: Option<Mismatch>,
}

fn key(call: &Call) -> String {
    serde_json::to_string(call).unwrap_or_default()
}

impl Player {
    pub fn new(recording: &Recording, assets: Option<Arc<Assets>>) -> Self {
        let exchanges = recording.calls.iter().flat_map(|entry| &entry.imports);
        let watch = |exchange: &Exchange| match &exchange.call {
            Call::Activations(call @ ActivationCall::Watch { .. }) => Some(call.clone()),
            _ => None,
        };
        let recorded_watches = exchanges.clone().filter_map(watch).collect();
        let constants = exchanges
            .filter(|exchange| exchange.call.is_constant())
            .map(|exchange| (key(&exchange.call), exchange.result.clone()))
            .collect();
        Self {
            constants,
            recorded_watches,
            spellings: recording.spellings.clone(),
            assets,
            ..Self::default()
        }
    }

    pub fn begin(&mut self, entry: &Entry) {
        if let Some(tick) = entry.export.tick() {
            self.tokens.truncate(tick.step as usize);
            self.tokens.push(tick.token);
        }
        self.imports.clone_from(&entry.imports);
        (self.next, self.rewinds, self.moves) = (0, 0, 0);
        self.is_search |= matches!(entry.export, Export::Explore(_));
    }

    pub fn end(&mut self) -> Option<Mismatch> {
        self.mismatch
            .take()
            .or_else(|| self.next_decision().map(|missed| Mismatch::Missing(missed.call)))
    }

    fn next_decision(&mut self) -> Option<Exchange> {
        let rest = &self.imports[self.next..];
        self.next += 1 + rest.iter().position(|exchange| exchange.call.is_decision())?;
        Some(self.imports[self.next - 1].clone())
    }

    fn decide(&mut self, call: Call) -> Result<Answer, Mismatch> {
        let Some(recorded) = self.next_decision() else { return Err(Mismatch::Extra(call)) };
        if recorded.call != call {
            return Err(Mismatch::Changed(Box::new(recorded.call), call));
        }
        if let (Call::Rewind(_), Ok(Value::Count(undone))) = (&call, &recorded.result) {
            self.tokens.truncate(self.tokens.len().saturating_sub(*undone as usize));
            self.rewinds += 1;
        }
        self.moves += usize::from(moves_focus(&recorded));
        Ok(recorded.result)
    }

    /// The recorded imports that were made on the branch that is in focus.
    fn focused(&self) -> &[Exchange] {
        self.imports.split(moves_focus).nth(self.moves).unwrap_or_default()
    }

    fn read_asset(&mut self, name: &str, call: &Call) -> Option<Answer> {
        let recorded = self.constants.get(&key(call));
        let Some(assets) = &self.assets else {
            if let Some(Ok(Value::Asset(Some(_)))) = recorded {
                self.assets_read.insert(name.into(), AssetOrigin::Recorded);
            }
            return recorded.cloned();
        };
        let installed = Ok(Value::Asset(assets.get(name).map(Hex)));
        let changed = recorded.is_some_and(|recorded| *recorded != installed);
        let origin = if changed { AssetOrigin::Changed } else { AssetOrigin::Installed };
        self.assets_read.insert(name.into(), origin);
        Some(installed)
    }

    fn read(&mut self, call: &Call, max_bytes: usize) -> Option<Answer> {
        let recorded = match call {
            Call::Asset(name) => return self.read_asset(name, call),
            Call::Activations(watch @ ActivationCall::Watch { .. }) => {
                self.watches.push(watch.clone());
                return Some(Ok(Value::Count(self.watches.len() as u32 - 1)));
            }
            Call::Activations(read)
                if read.is_observation() && !self.recorded_watches.starts_with(&self.watches) =>
            {
                None
            }
            _ if call.is_constant() => self.constants.get(&key(call)),
            // A rewind changes these answers, so look only between the matching rewinds.
            Call::Tokens(_) | Call::Signal(_) | Call::Slots => {
                let mut spans = self.focused().split(|past| matches!(past.call, Call::Rewind(_)));
                spans.nth(self.rewinds).and_then(|span| find(span, call))
            }
            Call::Candidates(..) => find(&self.imports, call),
            _ => find(self.focused(), call),
        };
        recorded.cloned().or_else(|| self.infer(call, max_bytes).map(Ok))
    }

    fn infer(&self, call: &Call, max_bytes: usize) -> Option<Value> {
        match call {
            Call::Note(..) => Some(Value::Nothing),
            Call::Activations(ActivationCall::Reading(readout)) => {
                let ActivationCall::Watch { at, direction, .. } =
                    self.watches.get(*readout as usize)?
                else {
                    return None;
                };
                let residual = find(self.focused(), &Call::Residual(at.layer as u32));
                let (Site::ResidMid, Ok(Value::Floats(residual))) = (at.site, residual?) else {
                    return None;
                };
                let project = |direction: &Vec<Float>| {
                    vec![Float(direction.iter().zip(residual).map(|(a, b)| a.0 * b.0).sum())]
                };
                Some(Value::Floats(direction.as_ref().map_or_else(|| residual.clone(), project)))
            }
            Call::Tokens(first) if !self.is_search => {
                Some(Value::Tokens(self.tokens.get(*first as usize..).unwrap_or_default().to_vec()))
            }
            Call::Spell(tokens) => {
                let mut bytes = Vec::new();
                for token in tokens {
                    bytes.extend_from_slice(&self.spellings.get(token)?.0);
                    if bytes.len() > max_bytes {
                        return None;
                    }
                }
                Some(Value::Bytes(Hex(bytes.into())))
            }
            Call::Top(count) => self.focused().iter().find_map(|exchange| match exchange {
                Exchange { call: Call::Top(asked), result: Ok(Value::Top(top)) }
                    if asked >= count =>
                {
                    Some(Value::Top(top.iter().take(usize::from(*count)).copied().collect()))
                }
                _ => None,
            }),
            _ => None,
        }
    }
}

fn moves_focus(exchange: &Exchange) -> bool {
    matches!(exchange.call, Call::Focus(_) | Call::Choose(_))
}

fn find<'a>(exchanges: &'a [Exchange], call: &Call) -> Option<&'a Answer> {
    exchanges.iter().find(|exchange| exchange.call == *call).map(|exchange| &exchange.result)
}

impl Imports for Arc<Mutex<Player>> {
    fn answer(&mut self, call: Call, max_bytes: usize) -> Result<Value, Fault> {
        let mut player = lock(self);
        let answer = if call.is_decision() {
            player.decide(call)
        } else {
            player.read(&call, max_bytes).ok_or(Mismatch::Unanswered(call))
        };
        match answer {
            Ok(answer) => answer.map_err(Fault),
            Err(mismatch) => {
                player.mismatch = Some(mismatch);
                Err(Fault("the replay left the recording".into()))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use ws_core::policy::Tick;

    use super::*;
    use crate::call::Outcome;

    fn at_step(player: &Mutex<Player>, step: u32, imports: Vec<(Call, Value)>) {
        let tick = Tick { step, token: 10 + step, logprob: -1.0, entropy: 1.0 };
        let imports = imports.into_iter().map(|(call, value)| Exchange { call, result: Ok(value) });
        let export = Export::Step(tick);
        lock(player).begin(&Entry { export, imports: imports.collect(), outcome: Outcome::Done });
    }

    #[test]
    fn tokens_that_were_never_asked_for_follow_from_ticks_and_rewinds() {
        let mut player = Arc::new(Mutex::new(Player::default()));
        at_step(&player, 0, vec![]);
        at_step(&player, 1, vec![(Call::Rewind(1), Value::Count(1))]);
        assert_eq!(player.answer(Call::Tokens(0), 99), Ok(Value::Tokens(vec![10, 11])));
        assert_eq!(player.answer(Call::Rewind(1), 99), Ok(Value::Count(1)));
        assert_eq!(player.answer(Call::Tokens(0), 99), Ok(Value::Tokens(vec![10])));
        assert!(lock(&player).end().is_none());
    }

    #[test]
    fn a_shorter_top_is_answered_and_a_longer_one_is_not() {
        let mut player = Arc::new(Mutex::new(Player::default()));
        let top = vec![(4, Float(-0.5)), (2, Float(-1.5))];
        at_step(&player, 0, vec![(Call::Top(2), Value::Top(top.clone()))]);
        assert_eq!(player.answer(Call::Top(1), 99), Ok(Value::Top(top[..1].to_vec())));
        assert!(player.answer(Call::Top(3), 99).is_err());
        assert!(matches!(lock(&player).end(), Some(Mismatch::Unanswered(Call::Top(3)))));
    }

    #[test]
    fn a_decision_that_is_left_out_is_reported() {
        let player = Mutex::new(Player::default());
        at_step(&player, 0, vec![(Call::Halt("enough".into()), Value::Nothing)]);
        assert!(matches!(lock(&player).end(), Some(Mismatch::Missing(Call::Halt(_)))));
    }
}
