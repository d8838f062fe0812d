//! A running request: the engine's events for all of its choices, as one series of pieces.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Instant;

use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use serde::Serialize;
use tokio::time::Sleep;
use tracing::{Instrument, Span};
use ws_chat::{Delta, ReplyParser};
use ws_core::Token;
use ws_engine::{Event, Finish, Generation, Outcome, Scored};
use ws_runtime::recall::Session;

use super::launch::Launched;
use super::report::{Report, Summary};
use crate::api::admission::Share;
use crate::api::blocking;
use crate::api::error::ApiError;
use crate::api::metrics::Metrics;

/// OpenAI's `finish_reason`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    /// The model, a stop string or a guest ended the turn.
    Stop,
    /// A limit cut it short, or a guest ended it before it had its required format.
    Length,
    /// The model ended it with calls to answer.
    ToolCalls,
}

/// What one event of the engine adds to one choice.
#[derive(Default)]
pub struct Piece {
    /// The choice.
    pub choice: usize,
    /// Scores of every prompt token but the first, in the choice's first piece if they are wanted.
    pub prompt: Vec<Scored>,
    /// A generated token.
    pub token: Option<Scored>,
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
    parsers: Vec<ReplyParser>,
    /// Tokens that the parsers must not see.
    hidden: Vec<Token>,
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
        let goes_on = matches!(event, Event::Prompt(_) | Event::Token(_));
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
        let Launched { generations, parsers, hidden, report, share } = launched;
        Self {
            unfinished: generations.len(),
            events: generations.into_iter().enumerate().map(events_of).collect(),
            parsers,
            hidden,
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
            Event::Token(scored) => Ok(self.token(choice, scored)),
            Event::Finished(outcome) => Ok(self.finish(choice, *outcome)),
            Event::Failed(error) => {
                Err(self.span.in_scope(|| ApiError::from_engine(error, self.input)))
            }
        }
    }

    fn token(&mut self, choice: usize, scored: Scored) -> Piece {
        let (parser, usage) = (&mut self.parsers[choice], &mut self.report.usage);
        if usage.completion == 0 {
            self.metrics.first_token(self.arrived.elapsed());
        }
        usage.completion += 1;
        if self.hidden.contains(&scored.token) {
            return Piece { choice, token: Some(scored), ..Piece::default() };
        }
        let deltas = parser.push(scored.token);
        usage.reasoning += usize::from(parser.last_was_reasoning());
        let visible = parser.last_was_content();
        Piece { choice, token: Some(scored), visible, deltas, ..Piece::default() }
    }

    fn finish(&mut self, choice: usize, outcome: Outcome) -> Piece {
        self.unfinished -= 1;
        self.report.end_choice(choice, &outcome);
        let parser = &mut self.parsers[choice];
        let mut deltas = parser.finish();
        let reason = match &outcome.finish {
            _ if outcome.malformed => FinishReason::Length,
            Finish::Length if !parser.stopped() => FinishReason::Length,
            Finish::Stop if !parser.reply().calls.is_empty() => FinishReason::ToolCalls,
            _ => FinishReason::Stop,
        };
        if let Finish::Asked(question) = outcome.finish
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
            choices = self.parsers.len(),
            prompt_tokens = usage.prompt,
            cached_tokens = usage.cached,
            completion_tokens = usage.completion,
            elapsed_ms = elapsed.as_millis() as u64,
            "generation ended"
        );
    }
}
