//! A running request: the engine's events for all of its choices, as one stream of updates.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Instant;

use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use tokio::time::Sleep;
use tracing::{Instrument, Span};
use ws_core::reply::{Delta, FinishReason, Parsed, Section};
use ws_engine::{Event, Finish, Generation, Outcome, TokenLogprob};
use ws_runtime::recall::Session;

use super::launch::Launched;
use super::report::{Report, Summary};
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
}

/// Dropping it cancels the choices that are still running, and logs how the request went.
pub struct RunningRequest {
    events: SelectAll<BoxStream<'static, Result<ChoiceEvent, ApiError>>>,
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

/// One event of one choice.
struct ChoiceEvent {
    choice: usize,
    event: Event,
    /// The episodes that the choice's end put on disk.
    remembered: usize,
}

/// A choice's events, up to the one that ends it. That one waits until `writer` has stored the
/// turn.
fn events_of(
    (choice, (generation, writer)): (usize, (Generation, Option<Session>)),
) -> BoxStream<'static, Result<ChoiceEvent, ApiError>> {
    let state = Some((generation, writer, Span::current()));
    stream::unfold(state, move |state| async move {
        let (mut generation, writer, span) = state?;
        let event = generation.next().await;
        let goes_on = matches!(event, Event::Prompt(_) | Event::Token(..));
        match (event, writer) {
            (Event::Finished(outcome), Some(session)) => {
                let write = blocking(move || {
                    let remembered = session.commit(&outcome).map_err(ApiError::from_memory)?;
                    Ok(ChoiceEvent { choice, event: Event::Finished(outcome), remembered })
                });
                Some((write.instrument(span).await, None))
            }
            (event, writer) => {
                let event = ChoiceEvent { choice, event, remembered: 0 };
                Some((Ok(event), goes_on.then_some((generation, writer, span))))
            }
        }
    })
    .boxed()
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
        let Launched { generations, report, share } = launched;
        Self {
            choices: generations.len(),
            unfinished: generations.len(),
            events: generations.into_iter().enumerate().map(events_of).collect(),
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
        let event = tokio::select! {
            biased;
            () = self.deadline.as_mut() => None,
            Some(event) = self.events.next() => Some(event),
        };
        let update = match event {
            Some(event) => event.and_then(|event| self.read(event)),
            None => Err(ApiError::timeout()),
        };
        let update = update.inspect_err(|error| self.outcome = error.code())?;
        if self.unfinished > 0 {
            return Ok((update, None));
        }
        self.outcome = "completed";
        Ok((update, Some(self.report.summarise())))
    }

    fn read(&mut self, event: ChoiceEvent) -> Result<ChoiceUpdate, ApiError> {
        let ChoiceEvent { choice, event, remembered } = event;
        self.report.remembered += remembered;
        match event {
            Event::Prompt(prompt) => Ok(ChoiceUpdate { choice, prompt, ..ChoiceUpdate::default() }),
            Event::Token(logprob, parsed) => Ok(self.token(choice, logprob, parsed)),
            Event::Finished(outcome) => Ok(self.finish(choice, *outcome)),
            Event::Failed(error) => {
                Err(self.span.in_scope(|| ApiError::from_engine(error, self.input)))
            }
        }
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

    fn finish(&mut self, choice: usize, outcome: Outcome) -> ChoiceUpdate {
        self.unfinished -= 1;
        self.report.end_choice(choice, &outcome);
        let Outcome { finish, reason, mut deltas, .. } = outcome;
        if let Finish::Asked(question) = finish
            && !question.is_empty()
        {
            deltas.push(Delta::Content(question));
        }
        ChoiceUpdate { choice, deltas, finish: Some(reason), ..ChoiceUpdate::default() }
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
