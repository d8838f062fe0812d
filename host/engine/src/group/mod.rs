//! One request in the engine: its life from the queue to its last event.

mod guests;

use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use crate::cache::KvCache;
use crate::channel::{EngineCommand, EventSender};
use crate::sequence::{Preempted, Sequence, StepOutputs};
use crate::{EngineOptions, Error, Event, Outcome, Request, Search};

/// A request's sequences: one, or the branches of a search.
pub(crate) struct SequenceGroup {
    /// Counts the requests that came before it.
    pub arrival: u64,
    /// If it is one of several choices for a prompt, the first one's `arrival`.
    pub family: Option<u64>,
    pub deadline: Option<Instant>,
    /// While it runs, one for each branch that it may run in a step.
    pub slots: Vec<usize>,
    /// At least one, by ascending id.
    pub branches: Vec<Sequence>,
    /// How long its guests took last time.
    pub guest_time: Duration,
    /// The number of the last step that began while it was in the batch.
    pub last_step: u64,
    client: EventSender,
    /// Set once, when the request is over.
    end: Option<Result<Outcome, Error>>,
    search: Option<Search>,
    /// Branches that are gone, until their pages are given back.
    pruned: Vec<Sequence>,
    /// Tokens sampled, over all branches.
    drawn: usize,
    /// Those of them that were rewound.
    rewound: usize,
    /// Those that came behind a guess, since the scheduler last counted them.
    pub verified: usize,
    /// The most tokens that were held back and then sent at once, which no client can keep up with.
    burst: usize,
}

impl SequenceGroup {
    pub fn new(
        arrival: u64,
        family: Option<u64>,
        (request, client): (Request, EventSender),
        options: &EngineOptions,
        engine: Sender<EngineCommand>,
    ) -> Self {
        let deadline = request.deadline;
        let (first, search) = Sequence::new(request, options, engine);
        Self {
            arrival,
            family,
            deadline,
            slots: Vec::new(),
            search,
            branches: vec![first],
            last_step: 0,
            verified: 0,
            guest_time: Duration::ZERO,
            client,
            end: None,
            pruned: Vec::new(),
            drawn: 0,
            rewound: 0,
            burst: 0,
        }
    }

    /// How many slots it needs.
    pub fn width(&self) -> usize {
        self.search.as_ref().map_or(1, |search| search.handle.slots())
    }

    /// Its first branch that has not ended. A request that waits for admission has just one.
    pub fn leading(&mut self) -> &mut Sequence {
        let index = self.branches.iter().position(|branch| branch.end.is_none());
        &mut self.branches[index.unwrap_or(0)]
    }

    pub fn runnable(&self) -> impl Iterator<Item = &Sequence> {
        self.branches.iter().filter(|branch| branch.is_runnable()).take(self.slots.len())
    }

    pub fn is_awaiting_recall(&self) -> bool {
        self.branches.iter().any(Sequence::is_awaiting_recall)
    }

    pub fn has_failed(&self) -> bool {
        self.branches.iter().any(|branch| matches!(branch.end, Some(Err(_))))
    }

    /// Whether every branch has drawn a token or ended, so that [`Self::run_guests`] is due.
    pub fn wants_guests(&self) -> bool {
        let is_ready = |branch: &Sequence| branch.end.is_some() || branch.wants_guests();
        self.end.is_none() && !self.has_failed() && self.branches.iter().all(is_ready)
    }

    pub fn has_trivial_guests(&self) -> bool {
        self.search.iter().all(|search| search.searcher.is_trivial())
            && self.branches.iter().all(Sequence::has_trivial_guests)
    }

    /// Takes its share of a step, and returns how many tokens it sampled.
    pub fn advance(&mut self, step: &StepOutputs<'_>, cache: &mut KvCache) -> usize {
        let advance = |branch: &mut Sequence| branch.advance(step, cache, &self.client);
        let drawn = self.branches.iter_mut().map(advance).filter(|&drew| drew).count();
        self.drawn += drawn;
        drawn
    }

    /// Makes the pages follow what the guests did.
    pub fn settle(&mut self, cache: &mut KvCache) {
        // A fork takes hold of its pages before its original can give them back.
        self.branches.iter_mut().chain(&mut self.pruned).for_each(|branch| branch.kv.hold(cache));
        self.pruned.drain(..).for_each(|mut branch| branch.kv.release(cache));
        if !matches!(self.end, Some(Err(_))) {
            self.branches.iter_mut().for_each(|branch| branch.settle(cache));
        }
    }

    /// Gives up every page in a way that loses nothing, if there is one. Several branches cannot,
    /// since they would no longer share their pages when they came back.
    pub fn preempt(&mut self, cache: &mut KvCache) -> Option<Preempted> {
        let running = self.branches.iter().filter(|branch| branch.end.is_none()).count();
        (running == 1 && !self.wants_guests() && self.leading().draw.is_none())
            .then(|| self.leading().preempt(cache))
            .flatten()
    }

    /// Drops the running branch with the worst mean logprob; false if there is only one.
    pub fn narrow(&mut self, cache: &mut KvCache) -> bool {
        let running =
            || self.branches.iter().enumerate().filter(|(_, branch)| branch.end.is_none());
        let worst = running().min_by(|a, b| a.1.mean_logprob().total_cmp(&b.1.mean_logprob()));
        let Some((worst, _)) = worst.filter(|_| running().count() > 1) else { return false };
        self.branches.remove(worst).kv.release(cache);
        self.branches.iter().for_each(Sequence::mark_narrowed);
        true
    }

    pub fn fail(&mut self, error: Error) {
        self.end.get_or_insert(Err(error));
    }

    /// Whether it has ended or was abandoned. It fails here if it is late, or its client is.
    pub fn is_over(&mut self, max_backlog: usize, now: Instant) -> bool {
        let failure = self.branches.iter().find_map(|branch| branch.end.as_ref()?.as_ref().err());
        if let Some(error) = failure {
            self.fail(error.clone());
        } else if self.client.backlog() > max_backlog + self.burst {
            self.fail(Error::Stalled(max_backlog));
        } else if self.deadline.is_some_and(|deadline| deadline <= now) {
            self.fail(Error::Timeout);
        }
        self.end.is_some() || self.client.is_gone()
    }

    /// Real tokens that the reply evicted.
    pub fn evicted(&self) -> usize {
        self.branches.first().map_or(0, Sequence::evicted)
    }

    /// Tells the client how the request ended.
    pub fn close(self) {
        if let Some(end) = self.end {
            self.client.send(end.map_or_else(Event::Failed, |end| Event::Finished(end.into())));
        }
    }
}
