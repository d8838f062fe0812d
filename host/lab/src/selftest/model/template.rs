//! Whether the chat template shows the model a whole conversation, and lets it end its turn.

use anyhow::{Context, Result, ensure};
use ws_chat::{Message, Role};
use ws_core::Family;

use super::report::{Verdict, quoted};
use super::runner::{Runner, conversation};

const MESSAGES: [(Role, &str); 4] = [
    (Role::System, "You answer in one short sentence."),
    (Role::User, "What is the capital of Italy?"),
    (Role::Assistant, "The capital of Italy is Rome."),
    (Role::User, "What is the capital of France?"),
];

pub fn check(device: &Runner) -> Result<Verdict> {
    let chat = conversation(MESSAGES.map(|(role, text)| Message::new(role, text)).into());
    let (tokenizer, prompt) = (&device.runtime.tokenizer, device.prompt(&chat)?);
    let text = tokenizer.decode(&prompt);
    let mut previous = 0;
    for (role, said) in MESSAGES {
        let name = role.name();
        let at = text.find(said).with_context(|| format!("the prompt lacks the {name}'s text"))?;
        // Some templates put the instructions in the last turn.
        if role != Role::System {
            ensure!(at >= previous, "the prompt has the {name}'s text out of order");
            previous = at;
        }
    }
    let is_doubled = tokenizer.bos().is_some_and(|bos| prompt.starts_with(&[bos, bos]));
    ensure!(!is_doubled, "the prompt begins with two BOS tokens");

    let (reply, has_ended) = device.reply(&chat)?;
    let answer = quoted(&reply.content);
    if !has_ended {
        // Harmony ends a past turn with another token than a new one.
        let can_end = device.runtime.engine.info().spec.family == Family::GptOss
            || prompt.iter().any(|token| tokenizer.stop_tokens().contains(token));
        ensure!(can_end, "the template ends no turn with a stop token, and {answer} ran on");
        return Ok(Verdict::Unsure(format!("the prompt is whole, but {answer} did not end")));
    }
    let has_leaked = ["</think>", "[/THINK]"].into_iter().any(|tag| reply.content.contains(tag));
    ensure!(!has_leaked, "reasoning was taken for the answer in {answer}");
    Ok(if reply.content.contains("Paris") {
        Verdict::Passed(format!("the model answered {answer} and ended its turn"))
    } else {
        Verdict::Unsure(format!("the prompt is whole, but the model answered {answer}"))
    })
}
