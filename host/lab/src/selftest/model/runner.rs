//! Runs greedy requests, with no guests and no memory store, and counts those that overflow.

use std::cell::Cell;

use anyhow::{Result, ensure};
use ws_chat::{Conversation, Message, ReasoningEffort, Reply};
use ws_core::Token;
use ws_engine::{Error, Event, Finish, HookConfig, Outcome, Request};
use ws_model::Checkpoint;
use ws_runtime::config::Config;
use ws_runtime::request::RequestBuilder;
use ws_runtime::{Runtime, load};

const REPLY_TOKENS: usize = 64;
/// More room for a model that may reason although it is asked not to.
const REASONING_TOKENS: usize = 192;

pub struct Runner {
    pub runtime: Runtime,
    pub config: Config,
    pub requests: Cell<usize>,
    /// Requests in which a GPU clamped a value.
    pub clamped: Cell<usize>,
    /// Requests whose logits were not finite.
    pub non_finite: Cell<usize>,
}

/// A conversation that asks for no reasoning.
pub fn conversation(messages: Vec<Message>) -> Conversation {
    Conversation { messages, reasoning_effort: ReasoningEffort::Off, ..Conversation::default() }
}

impl Runner {
    pub fn start(checkpoint: &Checkpoint, config: Config) -> Result<Self> {
        let backend = load::make_backend(&checkpoint.weights, &config)?;
        let runtime = Runtime::start(checkpoint.clone(), backend, &config)?;
        let (requests, clamped, non_finite) = Default::default();
        Ok(Self { runtime, config, requests, clamped, non_finite })
    }

    pub fn prompt(&self, conversation: &Conversation) -> Result<Vec<Token>> {
        Ok(self.runtime.chat.render(conversation, &|_| true)?.tokens)
    }

    /// The model's reply, and whether it ended its turn.
    pub fn reply(&self, conversation: &Conversation) -> Result<(Reply, bool)> {
        let reasons = self.runtime.chat.reasoning_markup().is_some();
        let builder = self.builder(REPLY_TOKENS + if reasons { REASONING_TOKENS } else { 0 });
        let (_, outcome) = self.run(builder.build(&builder.render(conversation)?)?)?;
        Ok((Reply::from(&outcome.reply), outcome.finish == Finish::Stop))
    }

    /// A request whose visible reply is exactly `answer`.
    pub fn answering(&self, conversation: &Conversation, answer: &str) -> Result<Request> {
        let answer = self.runtime.tokenizer.encode(answer)?;
        let builder = self.builder(answer.len());
        let mut request = builder.build(&builder.render(conversation)?)?;
        request.prompt.extend(self.runtime.chat.answer_prefix()?);
        request.control.force(answer)?;
        Ok(request)
    }

    /// The logprob of each token but the first. The last `decoded` of them take a step each.
    pub fn score(&self, tokens: &[Token], decoded: usize) -> Result<Vec<f32>> {
        let (prompt, forced) = tokens.split_at(tokens.len() - decoded);
        let mut builder = self.builder(decoded);
        builder.control.hooks = HookConfig::OFF;
        builder.ignore_eos = true;
        builder.score_prompt = true;
        let request = builder.build(&builder.raw(prompt.to_vec(), [].into()))?;
        request.control.force(forced.to_vec())?;
        let (logprobs, _) = self.run(request)?;
        let (expected, found) = (tokens.len() - 1, logprobs.len());
        ensure!(found == expected, "expected {expected} logprobs, found {found}");
        Ok(logprobs)
    }

    /// The logprobs of the prompt, if it is scored, and then of the reply.
    pub fn run(&self, request: Request) -> Result<(Vec<f32>, Outcome)> {
        let count = |cell: &Cell<usize>, did: bool| cell.set(cell.get() + usize::from(did));
        let mut generation = self.runtime.engine.submit(request)?;
        count(&self.requests, true);
        let mut logprobs: Vec<f32> = Vec::new();
        let outcome = loop {
            match generation.blocking_next() {
                Event::Prompt(tokens) => logprobs.extend(tokens.iter().map(|it| it.logprob)),
                Event::Token(token, _) => logprobs.push(token.logprob),
                Event::Finished(outcome) => break *outcome,
                Event::Failed(error) => {
                    count(&self.non_finite, matches!(error, Error::NotFinite));
                    return Err(error.into());
                }
            }
        };
        count(&self.clamped, outcome.warnings.iter().any(|it| it.code == "values_clamped"));
        Ok((logprobs, outcome))
    }

    fn builder(&self, max_tokens: usize) -> RequestBuilder<'_> {
        let mut builder = RequestBuilder::new(&self.runtime, &self.config);
        builder.max_tokens = Some(max_tokens);
        builder.control.max_forced = u32::MAX;
        builder
    }
}
