//! One request's tokens, and how far the cache has got through them.

use std::mem::take;

use ws_model::{Draw, Output, Row, Token};

use crate::cache::{KvCache, PageTable};
use crate::device::Device;
use crate::handle::Client;
use crate::reply::Reply;
use crate::steering::SteeringLog;
use crate::{Error, Event, Finish, Outcome, Request, Scored};

/// A sequence's part in the coming step.
struct Chunk {
    length: usize,
    targets: usize,
    draw: Option<Draw>,
}

pub(crate) struct Sequence {
    pub client: Client,
    pub pages: PageTable,
    pub slot: usize,
    /// Set once, when the sequence is over.
    pub end: Option<Result<Finish, Error>>,
    /// Set when it is first admitted.
    pub cached_tokens: Option<usize>,
    pub prompt_length: usize,
    /// The prompt, then the reply.
    tokens: Vec<Token>,
    /// How many of them have their KV written.
    written: usize,
    /// The prompt's scores, while they are being gathered.
    scores: Option<Vec<Scored>>,
    steering: SteeringLog,
    reply: Reply,
    chunk: Option<Chunk>,
}

impl Sequence {
    pub fn new(mut request: Request, client: Client, context_length: usize) -> Self {
        let tokens = take(&mut request.prompt);
        let mut sequence = Self {
            client,
            pages: PageTable::new(&request.cache_scope),
            slot: 0,
            end: None,
            cached_tokens: None,
            prompt_length: tokens.len(),
            written: 0,
            scores: request.score_prompt.then(Vec::new),
            steering: SteeringLog::default(),
            reply: Reply::new(request, context_length - tokens.len()),
            chunk: None,
            tokens,
        };
        sequence.follow_steering(true);
        if sequence.scores.is_none() {
            sequence.end = sequence.reply.ending().map(Ok);
        }
        sequence
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Tokens to run before the next one can be drawn.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.written
    }

    pub fn can_be_preempted(&self) -> bool {
        self.steering.can_replay()
    }

    /// What a controller sets holds from the pass of the newest token on.
    fn follow_steering(&mut self, always: bool) {
        let mut state = self.reply.request.turn.state();
        if take(&mut state.steering_changed) || always {
            self.steering.set(self.tokens.len() - 1, &state.steering);
        }
    }

    /// The earliest place that a rewind could have run again.
    fn settled(&self) -> usize {
        self.tokens.len() - self.reply.held() - 1
    }

    /// Takes pages for all of the tokens so far, reusing a cached prefix; false if they do not fit.
    pub fn claim_pages(&mut self, cache: &mut KvCache, spare: usize) -> bool {
        let unscored = self.scores.as_ref().map_or(usize::MAX, Vec::len);
        let reusable = self.settled().min(self.steering.untouched()).min(unscored);
        self.written = cache.attach(&mut self.pages, &self.tokens[..reusable]);
        let fits = cache.reserve_prompt(&mut self.pages, self.tokens.len(), spare);
        if !fits {
            self.release_pages(cache);
        }
        fits
    }

    pub fn release_pages(&mut self, cache: &mut KvCache) {
        cache.release(&mut self.pages);
        self.written = 0;
    }

    /// Plans a chunk of at most `tokens` tokens and `outputs` outputs. Returns its tokens and
    /// outputs, or none if there is no page for even one token.
    pub fn plan(
        &mut self,
        cache: &mut KvCache,
        tokens: usize,
        outputs: usize,
    ) -> Option<(usize, usize)> {
        let mut end = self.len().min(self.written + tokens).min(self.steering.span(self.written).end);
        let scored = self.scores.as_ref().map(Vec::len);
        match scored {
            // After a preemption, what is already scored is only recomputed.
            Some(scored) if self.written < scored => end = end.min(scored),
            Some(_) => end = end.min(self.written + outputs),
            None => {}
        }
        let end = cache.extend(&mut self.pages, end);
        let length = end.checked_sub(self.written).filter(|&length| length > 0)?;
        let targets = match scored == Some(self.written) {
            true => end.min(self.prompt_length - 1) - self.written,
            false => 0,
        };
        let draws = end == self.len() && self.reply.wants_tokens();
        match draws.then(|| self.reply.next_draw()).transpose() {
            Ok(draw) => self.chunk = Some(Chunk { length, targets, draw }),
            Err(error) => self.end = Some(Err(error)),
        }
        Some((length, targets + usize::from(draws)))
    }

    /// The planned chunk, as the backend takes it.
    pub fn row(&self) -> Option<Row<'_>> {
        let chunk = self.chunk.as_ref()?;
        let steering = self.steering.span(self.written);
        Some(Row {
            slot: self.slot,
            tokens: &self.tokens[self.written..][..chunk.length],
            place: self.written,
            position: self.written,
            full_pages: &self.pages.full,
            window_pages: &self.pages.window,
            virtual_pages: &[],
            steering: steering.directions,
            steered_from: (steering.start - self.written).min(chunk.length),
            targets: &self.tokens[self.written + 1..][..chunk.targets],
            draw: chunk.draw.clone(),
        })
    }

    /// Takes this sequence's share of a step's numbered outputs. True if it drew a token.
    pub fn advance(
        &mut self,
        outputs: &mut impl Iterator<Item = (usize, Output)>,
        device: &Device,
        cache: &mut KvCache,
    ) -> bool {
        let Some(chunk) = self.chunk.take() else { return false };
        self.written += chunk.length;
        let draws = chunk.draw.is_some();
        let mine: Vec<_> = outputs.take(chunk.targets + usize::from(draws)).collect();
        self.end = self.absorb(&mine, chunk.targets, device).transpose();
        if matches!(self.end, None | Some(Ok(_))) {
            let settled = self.written.min(self.settled());
            cache.publish(&mut self.pages, &self.tokens[..settled.min(self.steering.untouched())]);
            cache.slide_window(&mut self.pages, settled);
        }
        draws
    }

    fn absorb(
        &mut self,
        outputs: &[(usize, Output)],
        targets: usize,
        device: &Device,
    ) -> Result<Option<Finish>, Error> {
        let alternatives = self.reply.request.top_logprobs;
        let score = |&(index, output): &(usize, Output)| {
            if !(output.logprob.is_finite() && output.entropy.is_finite()) {
                return Err(Error::NotFinite);
            }
            let top = if alternatives > 0 {
                device.backend().top(index, alternatives)?
            } else {
                Vec::new()
            };
            Ok(Scored {
                token: output.token,
                logprob: output.logprob,
                entropy: output.entropy,
                top,
            })
        };
        if let Some(scores) = &mut self.scores {
            for output in &outputs[..targets] {
                scores.push(score(output)?);
            }
        }
        if let Some(scores) = self.scores.take_if(|scores| scores.len() + 1 == self.prompt_length) {
            self.client.send(Event::Prompt(scores));
            // A controller that ended the turn in `start` waited for the scores.
            if let Some(finish) = self.reply.ending() {
                return Ok(Some(finish));
            }
        }
        let Some(drawn) = outputs.get(targets) else {
            return Ok((self.pending() == 0).then_some(Finish::Length));
        };

        let verdict = self.reply.tick(score(drawn)?, drawn.0)?;
        self.tokens.push(drawn.1.token);
        // A rewind only forgets: the pass of the newest remaining token runs again, over its own KV.
        self.tokens.truncate(self.tokens.len() - verdict.rewound);
        self.written = self.tokens.len() - 1;
        self.follow_steering(verdict.rewound > 0);
        self.reply.release(&self.client, false);
        Ok(verdict.finish)
    }

    /// Tells the controller and the client how the sequence ended.
    pub fn close(mut self) {
        let Some(end) = self.end.take() else { return };
        let event = match end.and_then(|finish| self.reply.finish(&finish).map(|()| finish)) {
            Ok(finish) => {
                self.reply.release(&self.client, true);
                let trace = take(&mut self.reply.request.turn.state().trace);
                let cached_tokens = self.cached_tokens.unwrap_or(0);
                Event::Finished(Box::new(Outcome { finish, cached_tokens, trace }))
            }
            Err(error) => Event::Failed(error),
        };
        self.client.send(event);
    }
}
