//! Whether a recalled fact makes its answer as likely as the same text in the prompt does.

use anyhow::{Result, ensure};
use ws_chat::{Message, Role};
use ws_engine::Request;
use ws_runtime::recall;

use super::report::Verdict;
use super::runner::{Runner, conversation};
use crate::evaluation::harness::stated;

const FACT: &str = "My locker password is walnut-7391.";
const QUESTION: &str = "What is my locker password?";
const ANSWER: &str = "Your locker password is walnut-7391.";
/// How far apart the answer's two logprobs may be, in nats.
const TOLERANCE: f32 = 3.0;
/// If the text adds less than this, recall that did nothing could pass.
const LEAST_GAIN: f32 = 2.0 * TOLERANCE;

pub fn check(device: &Runner) -> Result<Verdict> {
    if !(device.config.hooks.enabled && device.config.hooks.kv_append) {
        return Ok(Verdict::Unsure("these settings turn virtual KV off".into()));
    }
    let logprob = |request: Request| -> Result<f32> { Ok(device.run(request)?.0.iter().sum()) };
    let (tokenizer, fact) = (&device.runtime.tokenizer, stated(FACT));
    let mut chat = conversation(vec![Message::new(Role::User, QUESTION)]);
    let without = logprob(device.answering(&chat, ANSWER)?)?;

    let request = device.answering(&chat, ANSWER)?;
    request.control.broadcast(recall::as_recalled(tokenizer, &fact, usize::MAX)?)?;
    let recalled = logprob(request)?;

    recall::put_in_conversation(tokenizer, &mut chat, &fact, usize::MAX)?;
    let as_text = logprob(device.answering(&chat, ANSWER)?)?;

    let detail = format!(
        "the answer's logprob is {recalled:.2} with recall, {as_text:.2} with text, {without:.2} with neither"
    );
    ensure!((recalled - as_text).abs() <= TOLERANCE, "{detail}");
    Ok(if as_text - without >= LEAST_GAIN {
        Verdict::Passed(detail)
    } else {
        Verdict::Unsure(format!("{detail}; the model hardly uses the fact"))
    })
}
