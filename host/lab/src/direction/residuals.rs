//! Reads residuals through the engine, as a guest would.

use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use ws_chat::Conversation;
use ws_core::policy::{Controller, Fault, Message, Tick};
use ws_core::{Family, Token};
use ws_engine::{Event, Generation, Hooks, Request, Turn, TurnOptions};
use ws_runtime::Runtime;

use super::examples::{Example, Prompt};
use super::fit::mean;

/// One example's residuals: `[hooked layers][tokens][hidden]`.
pub type Reading = Vec<Vec<Vec<f32>>>;

/// One step's residuals: `[hooked layers][hidden]`.
type Step = Vec<Vec<f32>>;

/// Which tokens to read.
#[derive(Clone, Copy)]
pub struct Plan {
    /// The most tokens of a reply. None reads all of a given reply, and generates none.
    pub reply_tokens: Option<usize>,
    /// Whether an example's tokens are averaged into one.
    pub average: bool,
}

/// A controller that changes nothing, and sends on each step's residuals.
struct Reader {
    turn: Turn,
    steps: Sender<Step>,
}

impl Controller for Reader {
    fn name(&self) -> &str {
        "direction"
    }

    fn step(&mut self, _now: Tick) -> Result<(), Fault> {
        let layers = self.turn.hooked_layers().into_iter();
        let step = layers.map(|layer| self.turn.residual(layer)).collect::<Result<Step, _>>()?;
        self.steps.send(step).map_err(|_| Fault("the residuals are no longer wanted".into()))
    }

    fn finish(&mut self, _reason: &str, _reply: &Message) -> Result<(), Fault> {
        Ok(())
    }
}

/// Runs the examples, a batch at a time.
pub fn collect(
    runtime: &Runtime,
    examples: &[Example],
    plan: Plan,
    progress: &ProgressBar,
) -> Result<Vec<Reading>> {
    let mut readings = Vec::new();
    for batch in examples.chunks(runtime.engine.info().options.max_sequences) {
        let mut running = Vec::new();
        for example in batch {
            running.push(start(runtime, example, plan).with_context(|| example.place.clone())?);
        }
        for (example, (generation, steps)) in batch.iter().zip(running) {
            readings.push(finish(generation, &steps, plan).with_context(|| example.place.clone())?);
            progress.inc(1);
        }
    }
    Ok(readings)
}

fn encode_prompt(runtime: &Runtime, example: &Example) -> Result<Vec<Token>> {
    let tokenizer = &runtime.tokenizer;
    match &example.prompt {
        Prompt::Text(text) => {
            let bos = tokenizer.bos().filter(|_| tokenizer.adds_bos());
            Ok(bos.into_iter().chain(tokenizer.encode(text)?).collect())
        }
        Prompt::Chat(messages) => {
            let conversation = Conversation { messages: messages.clone(), ..Default::default() };
            let mut prompt = runtime.chat.prepare(&conversation, &[])?.prompt().to_vec();
            // A Harmony prompt stops before the channel, which a given reply does not spell out.
            if example.reply.is_some() && runtime.engine.info().spec.family == Family::GptOss {
                prompt.extend(tokenizer.encode_markup("<|channel|>final<|message|>")?);
            }
            Ok(prompt)
        }
    }
}

fn start(runtime: &Runtime, example: &Example, plan: Plan) -> Result<(Generation, Receiver<Step>)> {
    // An adapter's writes would become part of the direction.
    let options = TurnOptions { max_forced: u32::MAX, hooks: Hooks::OFF, ..TurnOptions::default() };
    let turn = runtime.engine.turn(options);
    let mut reply_tokens = plan.reply_tokens.unwrap_or(0);
    if let Some(reply) = &example.reply {
        let mut reply = runtime.tokenizer.encode(reply)?;
        reply.truncate(plan.reply_tokens.unwrap_or(usize::MAX));
        reply_tokens = reply.len();
        turn.force(reply)?;
    }
    let (sender, steps) = channel();
    let mut request = Request::new(encode_prompt(runtime, example)?, turn.clone());
    // A token's residual appears in the step after the one that chose it.
    request.max_tokens = Some(reply_tokens + 1);
    request.sampling.temperature = 0.0;
    request.stop_tokens = runtime.tokenizer.stop_tokens().to_vec();
    request.controller = Some(Box::new(Reader { turn, steps: sender }));
    Ok((runtime.engine.submit(request)?, steps))
}

fn finish(mut generation: Generation, steps: &Receiver<Step>, plan: Plan) -> Result<Reading> {
    loop {
        match generation.blocking_next() {
            Event::Finished(_) => break,
            Event::Failed(error) => return Err(error.into()),
            Event::Prompt(_) | Event::Token(_) => {}
        }
    }
    let mut steps: Vec<Step> = steps.try_iter().collect();
    ensure!(!steps.is_empty(), "the model ran no step");
    // The first step is the prompt's last token, which counts only where there is no reply.
    if steps.len() > 1 {
        steps.remove(0);
    }
    let at_hook = |hook: usize| {
        let tokens = steps.iter().map(|step| &step[hook]);
        if plan.average { vec![mean(tokens)] } else { tokens.cloned().collect() }
    };
    Ok((0..steps[0].len()).map(at_hook).collect())
}
