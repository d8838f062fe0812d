//! A request's part between two steps: the search, each branch's guests, and the client's events.
//! It touches no page, and so can run on any thread.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use super::SequenceGroup;
use crate::search::Node;
use crate::{Error, Event, Finish};

impl SequenceGroup {
    /// Handles the tokens that the branches drew. [`Self::settle`] must follow.
    pub fn run_guests(&mut self) {
        let started = Instant::now();
        let outcome = catch_unwind(AssertUnwindSafe(|| self.take_draws()));
        if let Err(error) = outcome.unwrap_or(Err(Error::Panic)) {
            self.fail(error);
        }
        self.guest_time = started.elapsed();
    }

    fn take_draws(&mut self) -> Result<(), Error> {
        if self.branches.iter().any(|branch| branch.draw.is_some()) {
            self.explore()?;
        }
        for branch in &mut self.branches {
            self.rewound += branch.run_guests()?;
        }
        // Only a lone branch looks ahead.
        while self.search.is_none() && self.branches[0].end.is_none() {
            self.send();
            if !self.branches[0].draw_verified()? {
                break;
            }
            (self.drawn, self.verified) = (self.drawn + 1, self.verified + 1);
            self.rewound += self.branches[0].run_guests()?;
        }
        let most = self.search.as_ref().map(|search| search.handle.max_tokens());
        if most.is_some_and(|most| self.drawn >= most) {
            for branch in &mut self.branches {
                branch.end.get_or_insert(Ok(Finish::Length));
            }
        }
        // A search must not find its way around a guard by trying again.
        if let Some(stopped) = self.branches.iter().position(|branch| branch.is_stopped_by_guard) {
            self.finish(stopped)?;
        } else if self.branches.iter().all(|branch| branch.end.is_some()) {
            self.explore()?;
            self.finish(0)?;
        }
        self.send();
        Ok(())
    }

    /// Lets the searcher, if there is one, fork and prune.
    fn explore(&mut self) -> Result<(), Error> {
        let Some(search) = &mut self.search else { return Ok(()) };
        let searcher = search.handle.focused();
        let lent = self.branches.iter_mut().map(|branch| branch.begin_exploring(&searcher));
        let (shown, nodes): (Vec<_>, _) =
            lent.map(|(branch, node)| (branch, (branch.id, node))).unzip();
        let left = search.explore(&shown, nodes);
        self.branches.iter_mut().for_each(|branch| branch.end_exploring());
        self.match_branches(left?)
    }

    fn match_branches(&mut self, mut nodes: BTreeMap<u32, Node>) -> Result<(), Error> {
        let originals = self.branches.len();
        let mut gone = Vec::new();
        for index in 0..originals {
            let id = self.branches[index].id;
            let is_pruned = nodes.remove(&id).is_none();
            let mut forks: Vec<_> = nodes.extract_if(.., |_, node| node.source == id).collect();
            // One fork of a pruned branch carries on in its place, which spares copying its guests.
            let heir = forks.pop_if(|_| is_pruned);
            for (id, node) in forks {
                let fork = self.branches[index].fork()?;
                self.branches.push_mut(fork).become_branch(id, node);
            }
            match heir {
                Some((id, node)) => self.branches[index].become_branch(id, node),
                None => gone.extend(is_pruned.then_some(id)),
            }
        }
        self.pruned.extend(self.branches.extract_if(.., |branch| gone.contains(&branch.id)));
        self.pruned.iter_mut().for_each(|branch| branch.draw = None);
        self.branches.sort_by_key(|branch| branch.id);
        Ok(())
    }

    /// Makes the ended branch at `index` the reply.
    fn finish(&mut self, index: usize) -> Result<(), Error> {
        self.branches.swap(0, index);
        self.pruned.extend(self.branches.drain(1..));
        let reply = &mut self.branches[0];
        let finish = reply.end.clone().unwrap_or(Err(Error::Panic))?;
        let mut outcome = reply.finish(finish, self.search.as_mut())?;
        if self.search.is_some() {
            // Counting rewound tokens would tell the client what a required guest took back.
            outcome.discarded_tokens =
                self.drawn.saturating_sub(self.rewound + outcome.tokens.len());
        }
        self.end = Some(Ok(outcome));
        Ok(())
    }

    /// Sends the tokens that every branch has.
    fn send(&mut self) {
        let mut sent = 0;
        while let Some(token) = self.branches[0].outbox.peek()
            && self.branches.iter().all(|branch| branch.outbox.peek() == Some(token))
        {
            let copies = self.branches.iter_mut().filter_map(|branch| branch.outbox.pop());
            if let Some((scored, parsed)) = copies.reduce(|first, _| first) {
                self.client.send(Event::Token(scored, parsed));
                sent += 1;
            }
        }
        self.burst = self.burst.max(usize::saturating_sub(sent, 1));
    }
}
