//! One prompt's use of memory, from its cue to its writes.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, OnceLock};

use ws_chat::{Conversation, Truncation};
use ws_core::policy::Message;
use ws_core::{Token, lock};
use ws_engine::{Proposal, Request, Warning};
use ws_memory::{
    Episode, Hit, InMemoryStore, Policy, Query, Scope, Store, Turn, UNFINISHED, WriteReport,
};
use ws_tokenizer::Tokenizer;
use ws_wasm::{Context, Guest};

use super::layout::EvictionMap;
use super::passages::Origin;
use super::policy::GuestPolicy;
use super::search::Searcher;
use super::sequence::SequenceMemory;
use super::transcript::Transcript;
use super::{Error, Memories, RecallReport, passages, wording};
use crate::config::extra::MemoryOptions;

/// The most passages that are proposed of a turn, of a reply or of a history. Each is embedded
/// before the request ends.
pub const MAX_WRITES: usize = 1024;

/// Memory for the choices of one prompt. It is `Send` and `Sync`, and cheap to clone.
#[derive(Clone)]
pub struct Session(Arc<Shared>);

pub(super) struct Shared {
    pub memories: Memories,
    pub options: MemoryOptions,
    pub tokenizer: Arc<Tokenizer>,
    policy: Mutex<GuestPolicy>,
    scope: Option<Scope>,
    messages: Arc<[Message]>,
    transcript: OnceLock<Arc<Transcript>>,
    log: Mutex<RecallLog>,
}

#[derive(Default)]
struct RecallLog {
    recalled: Vec<RecallReport>,
    /// The whole statements of those that went into the prompt.
    in_prompt: HashSet<String>,
    warnings: Vec<Warning>,
}

impl Session {
    /// Starts the memory policy. With no `scope`, nothing
    /// is stored and only evicted text is recalled. The context's messages are the conversation as
    /// it was sent; a raw prompt is one user message.
    pub fn open(
        memories: &Memories,
        scope: Option<Scope>,
        options: MemoryOptions,
        guest: &Guest,
        guest_options: &str,
        context: Context,
    ) -> Result<Self, Error> {
        Ok(Self(Arc::new(Shared {
            memories: memories.clone(),
            options,
            tokenizer: context.tokenizer.clone(),
            messages: context.messages.clone(),
            policy: Mutex::new(GuestPolicy::start(guest, guest_options, context)?),
            scope,
            transcript: OnceLock::new(),
            log: Mutex::default(),
        })))
    }

    /// If the options allow prompt tokens, puts the turn's recall into its last turn as text.
    pub fn add_to_conversation(&self, conversation: &mut Conversation) -> Result<(), Error> {
        let Shared { tokenizer, options, .. } = &*self.0;
        wording::put_in_conversation(
            tokenizer,
            conversation,
            &self.retrieve(&[])?,
            options.prompt_tokens,
        )
    }

    /// Puts the turn's recall into a raw prompt as text, just after any BOS.
    pub fn add_to_prompt(&self, prompt: &mut Vec<Token>) -> Result<(), Error> {
        let Shared { tokenizer, options, .. } = &*self.0;
        let added =
            wording::as_recalled(tokenizer, &self.retrieve(prompt)?, options.prompt_tokens)?;
        let at = usize::from(prompt.first().is_some_and(|&first| Some(first) == tokenizer.bos()));
        prompt.splice(at..at, added.tokens);
        Ok(())
    }

    /// Gives one choice its memory, and queues the turn's recall unless that went into the prompt.
    /// What `cut` left out of the prompt counts as evicted. Its searches wait only for others of
    /// the same `owner`, and each recalls at most `budget` tokens.
    pub(crate) fn attach(
        &self,
        request: &mut Request,
        cut: &Truncation,
        owner: &str,
        budget: usize,
    ) -> Result<(), Error> {
        let Shared { memories, options, scope, log, messages, .. } = &*self.0;
        let transcript = self.0.transcript(&request.prompt);
        if !options.recall {
            return Ok(());
        }
        let is_absent = |Origin { message, bytes }: &Origin| {
            let role = messages.get(*message).map_or("", |message| &message.role);
            cut.loses(*message, role, bytes.clone())
        };
        let absent: Vec<bool> = transcript.origins.iter().map(is_absent).collect();
        let has_source = scope.is_some() || absent.contains(&true);
        let (layout, given) =
            (EvictionMap::new(request.prompt.clone(), absent), lock(log).in_prompt.clone());
        let searcher = Searcher::new(self.0.clone(), transcript.clone(), layout, given, budget);
        let memory = SequenceMemory::new(searcher.into(), has_source, memories.workers(owner));
        request.memory = Some(Box::new(memory));
        if options.prompt_tokens == 0 {
            request.control.recall(String::new()).map_err(|fault| Error::Host(fault.0))?;
        }
        Ok(())
    }

    /// Proposes the new turn, the reply that the client got, and what controllers wanted
    /// remembered. `snapshot` is the workspace at the reply's end, and none if the client left
    /// before that. Returns how many episodes the policy admitted, which are then durable.
    pub fn commit(
        &self,
        reply: &str,
        snapshot: Option<&[f32]>,
        proposals: Vec<Proposal>,
    ) -> Result<usize, Error> {
        let shared = &*self.0;
        let (transcript, time) = (shared.transcript(&[]), shared.options.time);
        let skipped = transcript.said().count().saturating_sub(MAX_WRITES);
        let with_snapshot = |passage: &Episode| Episode {
            snapshot: snapshot.unwrap_or_default().into(),
            ..passage.clone()
        };
        let note = |Proposal { goal, decision, outcome, tags, snapshot }| Episode {
            time,
            goal,
            decision,
            outcome,
            tags,
            snapshot,
            ..Episode::default()
        };
        let tagged = |mut passage: Episode| {
            passage.tags.extend(snapshot.is_none().then(|| UNFINISHED.into()));
            passage
        };
        let turn = Turn {
            messages: transcript.said().skip(skipped).map(with_snapshot).collect(),
            reply: passages::generated(reply, time)
                .into_iter()
                .take(MAX_WRITES)
                .map(tagged)
                .collect(),
            notes: proposals.into_iter().map(note).collect(),
            after: transcript.before_turn(),
            recalled: lock(&shared.log)
                .recalled
                .iter()
                .filter_map(|recalled| recalled.id)
                .collect(),
            history: transcript.history().collect(),
        };
        shared.write(|store, scope, policy| {
            if skipped > 0 {
                let message = format!("{skipped} passages at the start of the turn were not remembered, since a request proposes only its last {MAX_WRITES}");
                shared.warn("memory_skipped", message);
            }
            store.count_recalls(scope, &turn.recalled);
            store.write_turn(scope, &turn, policy)
        })
    }

    /// Proposes every message but the instructions, as a history. Returns how many episodes the
    /// policy admitted.
    pub fn append(&self) -> Result<usize, Error> {
        let mut passages = passages::passages(&self.0.messages, self.0.options.time);
        passages.retain(|(passage, _)| passage.role.is_some());
        if passages.len() > MAX_WRITES {
            let message = format!(
                "expected at most {MAX_WRITES} passages, found {}; send the history in parts",
                passages.len()
            );
            return Err(ws_memory::Error::Invalid(message).into());
        }
        let passages: Vec<Episode> = passages.into_iter().map(|(passage, _)| passage).collect();
        self.0.write(|store, scope, policy| store.append(scope, &passages, policy))
    }

    /// What a request with this text would recall from these times, in reading order.
    pub fn search(
        &self,
        request: &str,
        times: RangeInclusive<i64>,
    ) -> Result<Vec<RecallReport>, Error> {
        let hits = self.0.search(&Query { times, ..self.0.query(request) }, None)?;
        Ok(wording::in_order(hits).into_iter().map(|(report, _)| report).collect())
    }

    /// What the session could not do.
    pub fn warnings(&self) -> Vec<Warning> {
        lock(&self.0.log).warnings.clone()
    }

    /// What any choice has recalled so far, each once, in the order that it was read.
    pub fn recalled(&self) -> Vec<RecallReport> {
        lock(&self.0.log).recalled.clone()
    }

    /// The passages for the prompt, in reading order.
    fn retrieve(&self, prompt: &[Token]) -> Result<Vec<RecallReport>, Error> {
        let Shared { options, log, .. } = &*self.0;
        if !options.recall || options.prompt_tokens == 0 {
            return Ok(Vec::new());
        }
        let (transcript, layout) = (self.0.transcript(prompt).clone(), EvictionMap::default());
        let mut searcher = Searcher::new(
            self.0.clone(),
            transcript,
            layout,
            HashSet::new(),
            options.prompt_tokens,
        );
        let picks = searcher.read("")?;
        lock(log).in_prompt = searcher.into_given();
        Ok(picks.into_iter().map(|(report, _)| report).collect())
    }
}

impl Shared {
    pub fn query<'a>(&self, request: &'a str) -> Query<'a> {
        Query { now: self.options.time, ..Query::new(request, self.options.top_k) }
    }

    /// Searches the namespace, if there is one, and a sequence's own passages. Best first.
    pub fn search(
        &self,
        query: &Query<'_>,
        own: Option<&mut InMemoryStore>,
    ) -> Result<Vec<Hit>, Error> {
        let store = self.scope.as_ref().map(|_| self.memories.store()).transpose()?;
        let mut policy = lock(&self.policy);
        let found = self.memories.retriever().search(
            query,
            store.as_deref().zip(self.scope.as_ref()),
            own,
            &mut *policy,
        );
        let found = found.map_err(|error| policy.blame(error.into()))?;
        if found.degraded.is_some() {
            let message = "memory.reranker could not be run, so recall was less exact; the server's log has the cause";
            self.warn("reranker_unavailable", message.into());
        }
        Ok(found.hits)
    }

    /// Runs a write, if the request has a namespace and may write to it.
    fn write(
        &self,
        work: impl FnOnce(&Store, &Scope, &mut dyn Policy) -> Result<WriteReport, ws_memory::Error>,
    ) -> Result<usize, Error> {
        let Some(scope) = self.scope.as_ref().filter(|_| self.options.write) else { return Ok(0) };
        let (store, mut policy) = (self.memories.store()?, lock(&self.policy));
        let written =
            work(&store, scope, &mut *policy).map_err(|error| policy.blame(error.into()))?;
        self.memories.migrate_owner(scope.owner()).map(|()| written.stored.len())
    }

    fn warn(&self, code: &'static str, message: String) {
        let warnings = &mut lock(&self.log).warnings;
        if warnings.iter().all(|warning| warning.code != code) {
            warnings.push(Warning { code, message });
        }
    }

    pub fn report<'a>(&self, reports: impl Iterator<Item = &'a RecallReport>) {
        let recalled = &mut lock(&self.log).recalled;
        for report in reports {
            if recalled
                .iter()
                .all(|earlier| (earlier.id, &earlier.text) != (report.id, &report.text))
            {
                recalled.push(report.clone());
            }
        }
    }

    /// The first caller's `prompt` shows whether the messages are a raw prompt with markers in it.
    fn transcript(&self, prompt: &[Token]) -> &Arc<Transcript> {
        self.transcript.get_or_init(|| {
            let unmarked = self.without_markers(prompt);
            Arc::new(Transcript::new(
                unmarked.as_deref().unwrap_or(&self.messages),
                self.options.time,
            ))
        })
    }

    /// A raw prompt as one message for each stretch between its markers. A chat message's markup is
    /// only text, so its prompt does not end with the tokens that the markup would be.
    fn without_markers(&self, prompt: &[Token]) -> Option<Vec<Message>> {
        let [message] = &self.messages[..] else { return None };
        let tokenizer = &self.tokenizer;
        let markers: HashSet<Token> =
            prompt.iter().copied().filter(|&token| tokenizer.is_special(token)).collect();
        let is_marked =
            (markers.into_iter()).any(|marker| message.text.contains(&tokenizer.decode(&[marker])));
        let is_raw = || {
            let as_markup = tokenizer.encode_markup(&message.text);
            as_markup.is_ok_and(|tokens| prompt.ends_with(&tokens))
                || tokenizer.decode(prompt) == message.text
        };
        (is_marked && is_raw()).then(|| passages::between_markers(tokenizer, prompt))
    }
}
