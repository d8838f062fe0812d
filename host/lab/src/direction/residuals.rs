//! Reads residuals through the engine, as a guest would.

use std::sync::mpsc::{Receiver, channel};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use ws_chat::Conversation;
use ws_core::Point;
use ws_core::policy::{Fault, Tick};
use ws_engine::{Generation, HookConfig};
use ws_runtime::Runtime;
use ws_runtime::config::Config;
use ws_runtime::request::RequestBuilder;

use super::examples::{Example, Prompt};
use super::fit::mean;
use crate::observer::Observer;

/// One example's residuals: `[layers][tokens][hidden]`.
pub type Residuals = Vec<Vec<Vec<f32>>>;

/// One step's residuals: `[layers][hidden]`.
type Step = Vec<Vec<f32>>;

/// What to read.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    pub points: &'a [Point],
    /// The most tokens of a reply. None reads all of a given reply, and generates none.
    pub reply_tokens: Option<usize>,
    /// Whether an example's tokens are averaged into one.
    pub average: bool,
}

/// Runs the examples, a batch at a time.
pub fn collect(
    runtime: &Runtime,
    examples: &[Example],
    select: Selection<'_>,
    progress: &ProgressBar,
) -> Result<Vec<Residuals>> {
    let mut residuals = Vec::new();
    for batch in examples.chunks(runtime.engine.info().options.max_sequences) {
        let mut running = Vec::new();
        for example in batch {
            let started = start(runtime, example, select);
            running.push(started.with_context(|| example.location.clone())?);
        }
        for (example, (generation, steps)) in batch.iter().zip(running) {
            let read = finish(generation, &steps, select);
            residuals.push(read.with_context(|| example.location.clone())?);
            progress.inc(1);
        }
    }
    Ok(residuals)
}

fn start(
    runtime: &Runtime,
    example: &Example,
    select: Selection<'_>,
) -> Result<(Generation, Receiver<Step>)> {
    let tokenizer = &runtime.tokenizer;
    let mut reply = example.reply.as_ref().map(|reply| tokenizer.encode(reply)).transpose()?;
    reply.iter_mut().for_each(|reply| reply.truncate(select.reply_tokens.unwrap_or(usize::MAX)));
    let reply_tokens = reply.as_ref().map(Vec::len).or(select.reply_tokens).unwrap_or(0);

    let mut builder = RequestBuilder::new(runtime, &Config::default());
    // An adapter's writes would become part of the direction.
    (builder.control.hooks, builder.control.max_forced) = (HookConfig::OFF, u32::MAX);
    // A token's residual appears in the step after the one that chose it.
    builder.max_tokens = Some(reply_tokens + 1);
    let mut request = builder.build(&match &example.prompt {
        Prompt::Text(text) => {
            let bos = tokenizer.bos().filter(|_| tokenizer.adds_bos());
            builder.raw(bos.into_iter().chain(tokenizer.encode(text)?).collect(), [].into())
        }
        Prompt::Chat(messages) => {
            builder.render(&Conversation { messages: messages.clone(), ..Default::default() })?
        }
    })?;
    if reply.is_some() && matches!(example.prompt, Prompt::Chat(_)) {
        request.prompt.extend(runtime.chat.answer_prefix()?);
    }
    request.control.force(reply.unwrap_or_default())?;
    let (sender, steps) = channel();
    let control = request.control.join("direction", false);
    let readouts = select.points.iter().map(|&point| control.watch(point, None, false));
    let (readouts, link) = (readouts.collect::<Result<Vec<_>, _>>()?, control.clone());
    let on_step = move |_: Tick| -> Result<(), Fault> {
        let step = readouts
            .iter()
            .map(|&readout| control.reading(readout))
            .collect::<Result<Step, _>>()?;
        sender.send(step).map_err(|_| Fault("the residuals are no longer wanted".into()))
    };
    let controller = Box::new(Observer { name: "direction", on_step });
    request.controllers = vec![ws_engine::Link { control: link, controller }];
    Ok((runtime.engine.submit(request)?, steps))
}

fn finish(
    generation: Generation,
    steps: &Receiver<Step>,
    select: Selection<'_>,
) -> Result<Residuals> {
    generation.wait(drop)?;
    let mut steps: Vec<Step> = steps.try_iter().collect();
    ensure!(!steps.is_empty(), "the model ran no step");
    // The first step is the prompt's last token, which counts only where there is no reply.
    if steps.len() > 1 {
        steps.remove(0);
    }
    let at_hook = |hook: usize| {
        let tokens = steps.iter().map(|step| &step[hook]);
        if select.average { vec![mean(tokens)] } else { tokens.cloned().collect() }
    };
    Ok((0..steps[0].len()).map(at_hook).collect())
}
