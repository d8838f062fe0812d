//! Reshapes the histories that clients send into those that templates accept.

use std::collections::{HashSet, VecDeque};
use std::mem::take;

use super::generic::{append, result_text};
use crate::reply::ReasoningTags;
use crate::{Message, Role};

const ID_LENGTH: usize = 9;
/// Stands for a turn that a template insists on and the history lacks.
const FILLER: &str = "OK.";

/// Takes reasoning out of an assistant's content, where some clients keep it.
pub(super) fn separate_reasoning(message: &mut Message, tags: ReasoningTags) {
    if message.role == Role::Assistant
        && message.reasoning.is_none()
        && let Some(rest) = message.content.trim_start().strip_prefix(&tags.opening())
        && let Some((reasoning, content)) = rest.split_once(tags.close)
    {
        message.reasoning = Some(reasoning.trim_matches('\n').to_owned());
        message.content = content.trim_start_matches('\n').to_owned();
    }
}

/// Mistral's ids are nine letters or digits. Others are hashed, so that they are the same each turn.
pub(super) fn with_short_ids(mut messages: Vec<Message>) -> Vec<Message> {
    for message in &mut messages {
        for call in &mut message.tool_calls {
            call.id = short_id(&call.id);
        }
        if message.role == Role::Tool {
            let id = short_id(message.tool_call_id.as_deref().unwrap_or_default());
            message.tool_call_id = Some(id);
        }
    }
    messages
}

fn short_id(id: &str) -> String {
    if id.len() == ID_LENGTH && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return id.to_owned();
    }
    // FNV-1a, in base 36.
    let hash = id.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    });
    let digit = |place: usize| char::from_digit((hash / 36_u64.pow(place as u32) % 36) as u32, 36);
    (0..ID_LENGTH).filter_map(digit).collect()
}

/// Llama 3 makes one call a turn, and only their order ties results to calls.
pub(super) fn with_single_calls(messages: Vec<Message>) -> Vec<Message> {
    let mut single = Vec::new();
    let mut rest = VecDeque::from(messages);
    while let Some(mut message) = rest.pop_front() {
        if message.tool_calls.len() < 2 {
            single.push(message);
            continue;
        }
        let count = rest.iter().take_while(|next| next.role == Role::Tool).count();
        let mut results: Vec<Message> = rest.drain(..count).collect();
        results.sort_by(|left, right| left.tool_call_id.cmp(&right.tool_call_id));
        let mut results: Vec<_> =
            results.into_iter().map(|it| (it.tool_call_id.clone(), Some(it))).collect();
        for call in take(&mut message.tool_calls) {
            let found = results.binary_search_by(|(id, _)| id.as_ref().cmp(&Some(&call.id)));
            let role = Role::Assistant;
            single.push(Message { role, tool_calls: vec![call], ..take(&mut message) });
            single.extend(found.ok().and_then(|index| results[index].1.take()));
        }
        single.extend(results.into_iter().filter_map(|(_, result)| result));
    }
    single
}

/// Gemma 4's template shows only the results that directly follow their calls, so any other becomes
/// the user's text.
pub(super) fn with_stray_results_as_text(mut messages: Vec<Message>) -> Vec<Message> {
    let mut awaited = HashSet::new();
    for message in &mut messages {
        let id = message.tool_call_id.as_ref();
        let has_name = id.is_some_and(|id| awaited.contains(id)) || message.name.is_some();
        if message.role == Role::Tool {
            if has_name && !awaited.is_empty() {
                continue;
            }
            *message = Message::new(Role::User, result_text(message));
        }
        awaited = message.tool_calls.iter().map(|call| call.id.clone()).collect();
    }
    messages
}

/// All instructions as one message at the start.
pub(super) fn with_leading_instructions(messages: &[Message]) -> Vec<Message> {
    let (instructions, mut rest): (Vec<Message>, Vec<Message>) =
        messages.iter().cloned().partition(|message| message.role.is_instruction());
    let merged = instructions.into_iter().reduce(|mut first, next| {
        append(&mut first.content, "\n\n", &next.content);
        first
    });
    if let Some(merged) = merged {
        rest.insert(0, merged);
    }
    rest
}

/// The user and the assistant in turn, the user first. Calls and results do not count as turns.
pub(super) fn with_alternating_roles(messages: &[Message]) -> Vec<Message> {
    let mut joined: Vec<Message> = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        let is_empty = message.content.is_empty() && message.tool_calls.is_empty();
        match joined.last_mut() {
            _ if message.role == Role::Assistant && is_empty && index + 1 < messages.len() => {}
            Some(last) if last.role == message.role && last.role != Role::Tool => {
                if !message.content.is_empty() {
                    append(&mut last.content, "\n\n", &message.content);
                }
                last.tool_calls.extend_from_slice(&message.tool_calls);
            }
            _ => joined.push(message.clone()),
        }
    }
    let mut alternating = Vec::new();
    let (mut due, mut other) = (Role::User, Role::Assistant);
    for message in joined {
        if message.role == due && message.tool_calls.is_empty() {
            (due, other) = (other, due);
        } else if message.role == other && message.tool_calls.is_empty() {
            alternating.push(Message::new(due, FILLER));
        }
        alternating.push(message);
    }
    alternating
}
