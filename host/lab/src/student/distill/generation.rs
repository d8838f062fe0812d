//! Has a student that was just written continue some prompts, through the real engine.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use ws_chat::{Conversation, Message, Role};
use ws_core::Token;
use ws_model::{Checkpoint, LoadOptions};
use ws_runtime::config::{Config, Device};
use ws_runtime::request::RequestBuilder;
use ws_runtime::{Runtime, load};
use ws_train::student::Sample;

use super::documents;
use crate::train::replies::Renderer;

const QUESTIONS: [&str; 3] = [
    "Why is the sky blue?",
    "Give me a tip for keeping houseplants alive.",
    "Tell me a story about a lighthouse.",
];
const BEGINNINGS: [&str; 3] =
    ["The sky is blue because", "To keep a houseplant alive,", "Once upon a time,"];

struct Prompt {
    text: String,
    tokens: Vec<Token>,
}

/// Prompts as tokens.
pub struct Prompts {
    prompts: Vec<Prompt>,
    reply_tokens: usize,
}

impl Prompts {
    /// With `chat`, each is a user's message. Built-in ones stand in for an empty list.
    pub fn new(
        given: &[String],
        chat: bool,
        renderer: &Renderer,
        reply_tokens: usize,
    ) -> Result<Self> {
        let built_in = if chat { QUESTIONS } else { BEGINNINGS }.map(str::to_owned);
        let mut prompts = Vec::new();
        for text in if given.is_empty() { built_in.as_slice() } else { given } {
            ensure!(!text.is_empty(), "--prompt: expected some text, found none");
            let tokens = if chat {
                let messages = vec![Message::new(Role::User, text.as_str())];
                let conversation = Conversation { messages, ..Conversation::default() };
                renderer.chat.render(&conversation, &|_| true)?.tokens
            } else {
                documents::encode(&renderer.tokenizer, text)?
            };
            prompts.push(Prompt { text: text.clone(), tokens });
        }
        Ok(Self { prompts, reply_tokens })
    }

    /// Greedy replies from the model in a folder, on the CPU and with no guests. Any markup that it
    /// writes is kept.
    pub fn run(&self, folder: &Path) -> Result<Vec<Sample>> {
        let mut config = Config::default();
        config.model.device = Device::Cpu;
        config.hooks.enabled = false;
        config.server.max_concurrency = 1;
        let source = folder.to_str().context("--out: the path is not UTF-8")?;
        let checkpoint = Checkpoint::open(source, &LoadOptions::default())?;
        let backend = load::make_backend(&checkpoint.weights, &config)?;
        let runtime = Runtime::start(checkpoint, backend, &config)?;
        self.prompts.iter().map(|prompt| self.reply(&runtime, &config, prompt)).collect()
    }

    fn reply(&self, runtime: &Runtime, config: &Config, prompt: &Prompt) -> Result<Sample> {
        let max_tokens = Some(self.reply_tokens);
        let builder = RequestBuilder { max_tokens, ..RequestBuilder::new(runtime, config) };
        let request = builder.build(&builder.raw(prompt.tokens.clone(), [].into()))?;
        let mut tokens = Vec::new();
        runtime.engine.submit(request)?.wait(|sampled| tokens.push(sampled.token))?;
        Ok(Sample { prompt: prompt.text.clone(), reply: runtime.tokenizer.decode(&tokens) })
    }
}
