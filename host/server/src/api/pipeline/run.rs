//! A running request: the engine's events for all of its choices, as one series of pieces.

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
use crate::api::admission::Share;
use crate::api::blocking;
use crate::api::error::ApiError;
use crate::api::metrics::Metrics;

/// What one event of the engine adds to one choice.
#[derive(Default)]
pub struct Piece {
    pub choice: usize,
    /// Scores of every prompt token but the first, in the choice's first piece if they are wanted.
    pub prompt: Vec<TokenLogprob>,
    /// A generated token.
    pub token: Option<TokenLogprob>,
    /// Whether that token is part of the content.
    pub visible: bool,
    /// The text that can now be sent.
    pub deltas: Vec<Delta>,
    /// Set in the choice's last piece.
    pub finish: Option<FinishReason>,
}

/// Dropping it cancels the choices that are still running, and logs how the request went.
pub struct Run {
    events: SelectAll<BoxStream<'static, Result<Arrival, ApiError>>>,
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
    _shares: [Share; 2],
}

/// One event of one choice.
struct Arrival {
    choice: usize,
    event: Event,
    /// The episodes that the choice's end put on disk.
    remembered: usize,
}

/// A choice's events, up to the one that ends it. That one waits until `writer` has stored the turn.
fn events_of(
    (choice, (generation, writer)): (usize, (Generation, Option<Session>)),
) -> BoxStream<'static, Result<Arrival, ApiError>> {
    let state = Some((generation, writer, Span::current()));
    stream::unfold(state, move |state| async move {
        let (mut generation, writer, span) = state?;
        let event = generation.next().await;
        let goes_on = matches!(event, Event::Prompt(_) | Event::Token(..));
        match (event, writer) {
            (Event::Finished(outcome), Some(session)) => {
                let write = blocking(move || {
                    let remembered = session.commit(&outcome).map_err(ApiError::from_memory)?;
                    Ok(Arrival { choice, event: Event::Finished(outcome), remembered })
                });
                Some((write.instrument(span).await, None))
            }
            (event, writer) => {
                let arrival = Arrival { choice, event, remembered: 0 };
                Some((Ok(arrival), goes_on.then_some((generation, writer, span))))
            }
        }
    })
    .boxed()
}

impl Run {
    /// Follows a request that must end by `deadline`.
    pub fn new(
        launched: Launched,
        input: &'static str,
        arrived: Instant,
        deadline: Instant,
        metrics: Arc<Metrics>,
        body: Share,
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

    /// Waits for the next piece; the last comes with the summary. A failure of one choice is the
    /// failure of the request. It is cancel-safe.
    pub async fn next(&mut self) -> Result<(Piece, Option<Summary>), ApiError> {
        let event = tokio::select! {
            biased;
            () = self.deadline.as_mut() => None,
            Some(event) = self.events.next() => Some(event),
        };
        let piece = match event {
            Some(arrival) => arrival.and_then(|arrival| self.read(arrival)),
            None => Err(ApiError::timeout()),
        };
        let piece = piece.inspect_err(|error| self.outcome = error.code())?;
        if self.unfinished > 0 {
            return Ok((piece, None));
        }
        self.outcome = "completed";
        Ok((piece, Some(self.report.summarise())))
    }

    fn read(&mut self, arrival: Arrival) -> Result<Piece, ApiError> {
        let Arrival { choice, event, remembered } = arrival;
        self.report.remembered += remembered;
        match event {
            Event::Prompt(prompt) => Ok(Piece { choice, prompt, ..Piece::default() }),
            Event::Token(logprob, parsed) => Ok(self.token(choice, logprob, parsed)),
            Event::Finished(outcome) => Ok(self.finish(choice, *outcome)),
            Event::Failed(error) => {
                Err(self.span.in_scope(|| ApiError::from_engine(error, self.input)))
            }
        }
    }

    fn token(&mut self, choice: usize, logprob: TokenLogprob, parsed: Parsed) -> Piece {
        let usage = &mut self.report.usage;
        if usage.completion == 0 {
            self.metrics.first_token(self.arrived.elapsed());
        }
        usage.completion += 1;
        usage.reasoning += usize::from(parsed.section == Some(Section::Reasoning));
        let visible = parsed.section == Some(Section::Content);
        Piece { choice, token: Some(logprob), visible, deltas: parsed.deltas, ..Piece::default() }
    }

    fn finish(&mut self, choice: usize, outcome: Outcome) -> Piece {
        self.unfinished -= 1;
        self.report.end_choice(choice, &outcome);
        let Outcome { finish, reason, mut deltas, .. } = outcome;
        if let Finish::Asked(question) = finish
            && !question.is_empty()
        {
            deltas.push(Delta::Content(question));
        }
        Piece { choice, deltas, finish: Some(reason), ..Piece::default() }
    }
}

impl Drop for Run {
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
