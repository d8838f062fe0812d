//! A running request: the engine's events for all of its choices, as one stream of updates.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use tokio::time::Sleep;
use tracing::{Instrument, Span};
use ws_core::reply::{Delta, FinishReason, Parsed, Section};
use ws_engine::{Event, Finish, Generation, Outcome, TokenLogprob};

use super::launch::Launched;
use super::report::{Report, Summary};
use super::turn::TurnWriter;
use crate::api::admission::BudgetShare;
use crate::api::blocking;
use crate::api::error::ApiError;
use crate::api::metrics::Metrics;

/// What one event of the engine adds to one choice.
#[derive(Default)]
pub struct ChoiceUpdate {
    pub choice: usize,
    /// Scores of every prompt token but the first, in the choice's first update if they are wanted.
    pub prompt: Vec<TokenLogprob>,
    /// A generated token.
    pub token: Option<TokenLogprob>,
    /// Whether that token is part of the content.
    pub visible: bool,
    /// The text that can now be sent.
    pub deltas: Vec<Delta>,
    /// Set in the choice's last update.
    pub finish: Option<FinishReason>,
    /// In that update, the stop string that ended the choice.
    pub stop_string: Option<String>,
    /// The prompt's, in that update, for each captured layer.
    pub activations: Vec<Vec<f32>>,
}

/// Dropping it cancels the choices that are still running, and logs how the request went.
pub struct RunningRequest {
    /// Each with its choice.
    events: SelectAll<BoxStream<'static, (usize, Event)>>,
    writers: Vec<TurnWriter>,
    /// The last update, which waits until the turns are stored.
    storing: Option<BoxFuture<'static, Result<(ChoiceUpdate, usize), ApiError>>>,
    choices: usize,
    unfinished: usize,
    report: Report,
    /// The route's name for the field that holds the prompt.
    input: &'static str,
    arrived: Instant,
    deadline: Pin<Box<Sleep>>,
    metrics: Arc<Metrics>,
    span: Span,
    /// `completed`, `cancelled` or an error's code.
    outcome: &'static str,
    /// The body's text, the grammar and the scores are held for as long as the request runs.
    _shares: [BudgetShare; 2],
}

/// A choice's events, up to the one that ends it.
fn events_of((choice, generation): (usize, Generation)) -> BoxStream<'static, (usize, Event)> {
    let next = move |generation: Option<Generation>| async move {
        let mut generation = generation?;
        let event = generation.next().await;
        let goes_on = matches!(event, Event::Prompt(_) | Event::Token(..));
        Some(((choice, event), goes_on.then_some(generation)))
    };
    stream::unfold(Some(generation), next).boxed()
}

impl RunningRequest {
    /// Follows a request that must end by `deadline`.
    pub fn new(
        launched: Launched,
        input: &'static str,
        arrived: Instant,
        deadline: Instant,
        metrics: Arc<Metrics>,
        body: BudgetShare,
    ) -> Self {
        let Launched { generations, writers, report, share } = launched;
        Self {
            choices: generations.len(),
            unfinished: generations.len(),
            events: generations.into_iter().enumerate().map(events_of).collect(),
            writers,
            storing: None,
            report,
            input,
            arrived,
            deadline: Box::pin(tokio::time::sleep_until(deadline.into())),
            _shares: [body, share],
            metrics,
            span: Span::current(),
            outcome: "cancelled",
        }
    }

    /// Waits for the next update; the last comes with the summary. A failure of one choice is the
    /// failure of the request. It is cancel-safe.
    pub async fn next(&mut self) -> Result<(ChoiceUpdate, Option<Summary>), ApiError> {
        let update = self.advance().await.inspect_err(|error| {
            self.outcome = error.code();
            self.writers.iter_mut().for_each(TurnWriter::discard);
        })?;
        if self.unfinished > 0 {
            return Ok((update, None));
        }
        self.outcome = "completed";
        Ok((update, Some(self.report.summarise())))
    }

    async fn advance(&mut self) -> Result<ChoiceUpdate, ApiError> {
        let storing = match &mut self.storing {
            Some(storing) => storing,
            None => {
                let (choice, event) = tokio::select! {
                    biased;
                    () = self.deadline.as_mut() => return Err(ApiError::timeout()),
                    Some(event) = self.events.next() => event,
                };
                let update = self.read(choice, event)?;
                if self.unfinished > 0 || self.writers.is_empty() {
                    return Ok(update);
                }
                let mut writers = std::mem::take(&mut self.writers);
                let store = blocking(move || {
                    let counts: Result<usize, _> = writers.iter_mut().map(TurnWriter::commit).sum();
                    writers.iter_mut().for_each(TurnWriter::discard);
                    Ok((update, counts.map_err(ApiError::from_memory)?))
                });
                self.storing.insert(store.instrument(self.span.clone()).boxed())
            }
        };
        let (update, remembered) = tokio::select! {
            biased;
            () = self.deadline.as_mut() => return Err(ApiError::timeout()),
            stored = storing => stored?,
        };
        self.report.remembered = remembered;
        Ok(update)
    }

    fn read(&mut self, choice: usize, event: Event) -> Result<ChoiceUpdate, ApiError> {
        let update = match event {
            Event::Prompt(prompt) => ChoiceUpdate { choice, prompt, ..ChoiceUpdate::default() },
            Event::Token(logprob, parsed) => self.token(choice, logprob, parsed),
            Event::Finished(outcome) => self.finish(choice, *outcome),
            Event::Failed(error) => {
                return Err(self.span.in_scope(|| ApiError::from_engine(error, self.input)));
            }
        };
        if let Some((writer, true)) = self.writer(choice) {
            writer.send(&update.deltas);
        }
        Ok(update)
    }

    /// The writer of a choice's prompt, and whether the choice is that prompt's first.
    fn writer(&mut self, choice: usize) -> Option<(&mut TurnWriter, bool)> {
        let n = self.choices.checked_div(self.writers.len())?;
        Some((&mut self.writers[choice / n], choice.is_multiple_of(n)))
    }

    fn token(&mut self, choice: usize, logprob: TokenLogprob, parsed: Parsed) -> ChoiceUpdate {
        let usage = &mut self.report.usage;
        if usage.completion == 0 {
            self.metrics.first_token(self.arrived.elapsed());
        }
        usage.completion += 1;
        usage.reasoning += usize::from(parsed.section == Some(Section::Reasoning));
        let visible = parsed.section == Some(Section::Content);
        let (token, deltas) = (Some(logprob), parsed.deltas);
        ChoiceUpdate { choice, token, visible, deltas, ..ChoiceUpdate::default() }
    }

    fn finish(&mut self, choice: usize, mut outcome: Outcome) -> ChoiceUpdate {
        self.unfinished -= 1;
        self.report.end_choice(choice, &outcome);
        if let Some((writer, is_first)) = self.writer(choice) {
            writer.end_choice(is_first, &mut outcome);
        }
        let Outcome { finish, reason, mut deltas, activations, stop_string, .. } = outcome;
        if let Finish::Asked(question) = finish
            && !question.is_empty()
        {
            deltas.push(Delta::Content(question));
        }
        ChoiceUpdate {
            choice,
            deltas,
            activations,
            stop_string,
            finish: Some(reason),
            ..ChoiceUpdate::default()
        }
    }
}

impl Drop for RunningRequest {
    fn drop(&mut self) {
        let (usage, elapsed) = (self.report.usage, self.arrived.elapsed());
        self.metrics.generation(self.outcome, elapsed);
        self.metrics.memory(self.report.recalled, self.report.remembered);
        let _entered = self.span.enter();
        tracing::info!(
            outcome = self.outcome,
            choices = self.choices,
            prompt_tokens = usage.prompt,
            cached_tokens = usage.cached,
            completion_tokens = usage.completion,
            elapsed_ms = elapsed.as_millis() as u64,
            "generation ended"
        );
    }
}
