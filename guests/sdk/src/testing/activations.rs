//! The fake host's activations. Every site of a layer reads as that layer's residual, and edits are
//! checked and kept in the [`Run`](super::Run) without moving the scripted model.

use super::imports::{import, top};
use super::latent::check_vector;
use super::turn::{Turn, World};
use crate::Token;
use crate::activations::{Change, Edit, Point};

#[derive(Clone)]
pub struct Readout {
    at: Point,
    direction: Option<Vec<f32>>,
    prompt: bool,
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn count_layers(turn: &Turn) -> u32 {
    turn.host.residuals.keys().next_back().map_or(0, |last| last + 1)
}

fn check(turn: &Turn, at: Point, vector: Option<&[f32]>) -> Result<(), String> {
    let layers = count_layers(turn);
    if at.layer >= layers {
        return Err(format!("expected a layer below {layers}, found {}", at.layer));
    }
    vector.map_or(Ok(()), |vector| check_vector(vector, turn.host.hidden_size()))
}

/// A readout's values in this step, or at each token of the prompt.
fn rows(turn: &Turn, id: u32, of_prompt: bool) -> Result<Vec<Vec<f32>>, String> {
    let Readout { at, direction, prompt } =
        turn.readouts.get(id as usize).ok_or_else(|| format!("there is no readout {id}"))?;
    let residual = turn.host.residuals.get(&at.layer).cloned();
    let rows = match of_prompt {
        true if *prompt && turn.started => turn.host.prompt.iter().map(|it| it.1.clone()).collect(),
        false if turn.logprobs.is_some() => {
            vec![residual.unwrap_or(vec![0.0; turn.host.hidden_size()])]
        }
        _ => Vec::new(),
    };
    let read = |row: Vec<f32>| direction.as_ref().map(|it| vec![dot(it, &row)]).unwrap_or(row);
    Ok(rows.into_iter().map(read).collect())
}

pub fn layers() -> u32 {
    import("layers", World::Controller, |turn| Ok(count_layers(turn)))
}

pub fn set_edits(edits: Vec<Edit>) {
    import("set-edits", World::Controller, |turn| {
        for Edit { at, change, .. } in &edits {
            match change {
                Change::Clamp(direction, _) if dot(direction, direction) == 0.0 => {
                    return Err("a clamp needs a direction, and this one's length is 0".into());
                }
                Change::Add(vector) | Change::Clamp(vector, _) | Change::Replace(vector) => {
                    check(turn, *at, Some(vector))?;
                }
                Change::Features(..) => check(turn, *at, None)?,
            }
        }
        turn.run.edits = edits;
        Ok(())
    });
}

pub fn watch(at: Point, direction: Option<&[f32]>, prompt: bool) -> u32 {
    import("watch", World::Controller, |turn| {
        check(turn, at, direction)?;
        if turn.started {
            return Err("it can only be called in `start`".into());
        }
        turn.readouts.push(Readout { at, direction: direction.map(<[f32]>::to_vec), prompt });
        Ok(turn.readouts.len() as u32 - 1)
    })
}

pub fn reading(id: u32) -> Vec<f32> {
    import("reading", World::Controller, |turn| Ok(rows(turn, id, false)?.concat()))
}

pub fn prompt_reading(id: u32, first: u32, count: u32) -> Vec<f32> {
    import("prompt-reading", World::Controller, |turn| {
        Ok(rows(turn, id, true)?
            .into_iter()
            .skip(first as usize)
            .take(count as usize)
            .flatten()
            .collect())
    })
}

pub fn prompt_tokens() -> Vec<Token> {
    import("prompt-tokens", World::Controller, |turn| {
        Ok(turn.host.prompt.iter().filter(|_| turn.started).map(|it| it.0).collect())
    })
}

/// Every layer already knows the model's answer.
pub fn lens(ids: &[u32], count: u8) -> Vec<Vec<(Token, f32)>> {
    let read =
        ids.iter().flat_map(|&id| import("lens", World::Controller, |turn| rows(turn, id, false)));
    read.map(|_| top(count)).collect()
}

pub fn open_sae(asset: &str) -> Result<(Option<Point>, u32), String> {
    import("open-sae", World::Controller, |turn| {
        let found = turn.host.saes.get(asset).map(|(at, features)| (*at, features.len() as u32));
        Ok(found.ok_or_else(|| format!("this guest's assets have no folder `{asset}`")))
    })
}

pub fn features(asset: &str, id: u32, prompt: bool, count: u8) -> Vec<Vec<(u32, f32)>> {
    import("features", World::Controller, |turn| {
        let (_, directions) = turn.host.saes.get(asset).ok_or("call `open-sae` first")?;
        let encode = |row: Vec<f32>| {
            let all = (0..).zip(directions.iter().map(|direction| dot(direction, &row)));
            let mut active: Vec<(u32, f32)> = all.filter(|feature| feature.1 > 0.0).collect();
            active.sort_by(|a, b| b.1.total_cmp(&a.1));
            active.truncate(count.into());
            active
        };
        Ok(rows(turn, id, prompt)?.into_iter().map(encode).collect())
    })
}

pub fn control_vector(asset: &str) -> Result<Vec<(u32, Vec<f32>)>, String> {
    import("control-vector", World::Controller, |turn| {
        let found = turn.host.control_vectors.get(asset).cloned();
        Ok(found.ok_or_else(|| format!("asset `{asset}`: give it with `FakeHost::control_vector`")))
    })
}
