//! The engine's [`Memory`] for one sequence. On the engine thread it only queues work.

use std::collections::VecDeque;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use ws_core::Token;
use ws_core::policy::{Memory, RecallReply};

use super::lane::Lane;
use super::lock;
use super::search::Searcher;

/// A cue, with the tokens that were evicted since the one before.
struct Question {
    evicted: Vec<Token>,
    cue: String,
    reply: RecallReply,
}

/// What a sequence shares with the workers.
struct Desk {
    /// Never held during a search, so the engine thread does not wait for one.
    questions: Mutex<VecDeque<Question>>,
    searcher: Mutex<Searcher>,
}

pub struct SequenceMemory {
    /// False while there is no namespace and nothing was evicted, when no worker is needed.
    has_source: bool,
    evicted: Vec<Token>,
    desk: Arc<Desk>,
    lane: Lane,
}

impl SequenceMemory {
    pub fn new(searcher: Searcher, has_source: bool, lane: Lane) -> Self {
        let desk = Desk { questions: Mutex::default(), searcher: Mutex::new(searcher) };
        Self { has_source, evicted: Vec::new(), desk: Arc::new(desk), lane }
    }
}

impl Memory for SequenceMemory {
    fn recall(&mut self, cue: String, reply: RecallReply) {
        if !self.has_source {
            return reply(Ok(Vec::new()));
        }
        let question = Question { evicted: mem::take(&mut self.evicted), cue, reply };
        lock(&self.desk.questions).push_back(question);
        // If the sequence has gone by the time that a worker is free, there is nothing to do.
        let desk = Arc::downgrade(&self.desk);
        let job = move || {
            if let Some(desk) = desk.upgrade() {
                desk.answer_next();
            }
        };
        if self.lane.run(job).is_err() {
            // The engine counts a dropped reply as a failure.
            lock(&self.desk.questions).clear();
        }
    }

    fn evicted(&mut self, tokens: Vec<Token>) {
        self.has_source = true;
        self.evicted.extend(tokens);
    }
}

impl Desk {
    fn answer_next(&self) {
        // Taken first, so that questions are answered in order whichever worker runs this.
        let mut searcher = lock(&self.searcher);
        let next = lock(&self.questions).pop_front();
        let Some(Question { evicted, cue, reply }) = next else { return };
        reply(match catch_unwind(AssertUnwindSafe(|| searcher.recall(&evicted, &cue))) {
            Ok(answer) => answer.map_err(|error| error.to_string()),
            Err(_) => Err("the search failed unexpectedly; the server's log has the cause".into()),
        });
    }
}
