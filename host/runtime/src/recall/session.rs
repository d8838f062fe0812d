//! One prompt's use of memory, from its cue to its writes.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, OnceLock};

use ws_chat::{Conversation, Truncation};
use ws_core::policy::Message;
use ws_core::{Token, lock};
use ws_engine::{Outcome, Proposal, Request, Warning};
use ws_memory::{Draft, Scope, Store};
use ws_tokenizer::Tokenizer;
use ws_wasm::{Context, Guest};

use super::layout::EvictionMap;
use super::passages::Origin;
use super::policy::GuestPolicy;
use super::search::{Searcher, sort_for_reading};
use super::sequence::SequenceMemory;
use super::{Error, Memories, RecallReport, cue, passages, wording};
use crate::config::extra::MemoryOptions;

/// Only so many of a conversation's latest passages are proposed, since each new one is embedded
/// before the reply ends.
const MAX_WRITES: usize = 1024;

/// Memory for the choices of one prompt. It is `Send` and `Sync`, and cheap to clone.
#[derive(Clone)]
pub struct Session(Arc<Shared>);

pub(super) struct Shared {
    pub memories: Memories,
    pub options: MemoryOptions,
    pub tokenizer: Arc<Tokenizer>,
    pub policy: Mutex<GuestPolicy>,
    scope: Option<Scope>,
    messages: Arc<[Message]>,
    extracted: OnceLock<Extracted>,
    log: Mutex<RecallLog>,
}

/// The cue and the passages that were extracted from the messages.
struct Extracted {
    cue: String,
    passages: Arc<[Draft]>,
    /// For each passage.
    origins: Vec<Origin>,
}

#[derive(Default)]
struct RecallLog {
    recalled: Vec<RecallReport>,
    /// How many of those the store has been told of.
    counted: usize,
    /// The whole texts of those that went into the prompt.
    in_prompt: HashSet<String>,
    /// Passages that were too early in the conversation to be proposed, and that the store lacks.
    unproposed: usize,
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
            extracted: OnceLock::new(),
            log: Mutex::default(),
        })))
    }

    /// If the options allow prompt tokens, puts the turn's recall into its last turn as text.
    pub fn add_to_conversation(&self, conversation: &mut Conversation) -> Result<(), Error> {
        wording::put_in_conversation(conversation, &self.retrieve(&[])?);
        Ok(())
    }

    /// Puts the turn's recall into a raw prompt as text, just after any BOS.
    pub fn add_to_prompt(&self, prompt: &mut Vec<Token>) -> Result<(), Error> {
        let tokenizer = &self.0.tokenizer;
        let mut added = Vec::new();
        for text in self.retrieve(prompt)? {
            added.extend(wording::encode(tokenizer, &text)?);
        }
        let at = usize::from(prompt.first().is_some_and(|&first| Some(first) == tokenizer.bos()));
        prompt.splice(at..at, added);
        Ok(())
    }

    /// Gives one choice its memory, and queues the turn's recall unless that went into the prompt.
    /// What `cut` left out of the prompt counts as evicted. Its searches wait only for others of
    /// the same `owner`.
    pub(crate) fn attach(
        &self,
        request: &mut Request,
        cut: &Truncation,
        owner: &str,
    ) -> Result<(), Error> {
        let Shared { memories, options, scope, log, messages, .. } = &*self.0;
        let extracted = self.0.extracted(&request.prompt);
        if !options.recall {
            return Ok(());
        }
        let (passages, given) = (extracted.passages.clone(), lock(log).in_prompt.clone());
        let is_absent = |Origin { message, bytes }: &Origin| {
            let role = messages.get(*message).map_or("", |message| &message.role);
            cut.loses(*message, role, bytes.clone())
        };
        let absent: Vec<bool> = extracted.origins.iter().map(is_absent).collect();
        let has_source = scope.is_some() || absent.contains(&true);
        let layout = EvictionMap::new(request.prompt.clone(), absent);
        let searcher = Searcher::new(self.0.clone(), passages, layout, given);
        let memory = SequenceMemory::new(searcher, has_source, memories.workers(owner));
        request.memory = Some(Box::new(memory));
        if options.prompt_tokens == 0 && !extracted.cue.is_empty() {
            request.control.recall(extracted.cue.clone()).map_err(|fault| Error::Host(fault.0))?;
        }
        Ok(())
    }

    /// Proposes what users stated and tools returned, unless the namespace has seen it, and then
    /// what the controller wanted remembered. Returns how many episodes the policy admitted, which
    /// are then durable.
    pub fn commit(&self, outcome: &Outcome) -> Result<usize, Error> {
        let shared = &*self.0;
        let Some(scope) = shared.scope.as_ref().filter(|_| shared.options.write) else {
            return Ok(0);
        };
        let passages = shared.extracted(&[]).passages.iter();
        let stated: Vec<&Draft> = passages.filter(|passage| passage.key.is_some()).collect();
        let (skipped, latest) = stated.split_at(stated.len().saturating_sub(MAX_WRITES));
        let with_snapshot =
            |&passage: &&Draft| Draft { snapshot: outcome.snapshot.clone(), ..passage.clone() };
        let proposed = outcome.proposals.iter().cloned().map(draft_of);
        let drafts: Vec<Draft> = latest.iter().map(with_snapshot).chain(proposed).collect();

        let store = shared.memories.store()?;
        store.count_recalls(scope, &shared.take_uncounted());
        let skipped: Vec<_> = skipped.iter().filter_map(|passage| passage.key).collect();
        let unproposed = store.seen(scope, &skipped)?.into_iter().filter(|seen| !seen).count();
        lock(&shared.log).unproposed = unproposed;
        if drafts.is_empty() {
            return Ok(0);
        }
        let mut policy = lock(&shared.policy);
        let written = store.write(scope, drafts, &mut *policy);
        let written = written.map_err(|error| policy.blame(error.into()))?;
        shared.memories.migrate_owner(scope.owner()).map(|()| written.stored.len())
    }

    /// What the latest commit could not do.
    pub fn warning(&self) -> Option<Warning> {
        let count = lock(&self.0.log).unproposed;
        (count > 0).then(|| Warning {
            code: "memory_skipped",
            message: format!("{count} passages at the start of the conversation were not remembered, since a request proposes only its latest {MAX_WRITES}"),
        })
    }

    /// What any choice has recalled so far, each once, in the order that it was read.
    pub fn recalled(&self) -> Vec<RecallReport> {
        lock(&self.0.log).recalled.clone()
    }

    /// The texts for the prompt, in reading order. Only the best is cut to fit.
    fn retrieve(&self, prompt: &[Token]) -> Result<Vec<String>, Error> {
        let Shared { options, tokenizer, log, .. } = &*self.0;
        if !options.recall || options.prompt_tokens == 0 {
            return Ok(Vec::new());
        }
        let Extracted { cue, passages, .. } = self.0.extracted(prompt);
        let mut searcher =
            Searcher::new(self.0.clone(), passages.clone(), EvictionMap::default(), HashSet::new());
        let (mut picks, mut room) = (Vec::new(), options.prompt_tokens);
        for mut found in searcher.find(cue)? {
            let whole = found.report.text.clone();
            let Some(text) = wording::shortened(tokenizer, &whole, room)? else { continue };
            if text == whole || picks.is_empty() {
                room -= wording::encode(tokenizer, text)?.len();
                found.report.text = text.to_owned();
                picks.push(found);
                lock(log).in_prompt.insert(whole);
            }
        }
        sort_for_reading(&mut picks);
        let texts = picks.iter().map(|found| found.report.text.clone()).collect();
        for found in picks {
            self.0.report(found.report);
        }
        Ok(texts)
    }
}

impl Shared {
    /// The store and the scope, if anything was ever written there.
    pub fn nonempty_store(&self) -> Result<Option<(Arc<Store>, &Scope)>, Error> {
        let Some(scope) = &self.scope else { return Ok(None) };
        let store = self.memories.store()?;
        Ok(store.namespace(scope)?.map(|_| (store, scope)))
    }

    pub fn report(&self, report: RecallReport) {
        let mut log = lock(&self.log);
        if log.recalled.iter().all(|earlier| earlier.text != report.text) {
            log.recalled.push(report);
        }
    }

    /// The ids of the stored episodes that were recalled since the last call.
    fn take_uncounted(&self) -> Vec<i64> {
        let mut log = lock(&self.log);
        let ids = log.recalled[log.counted..].iter().filter_map(|recalled| recalled.id).collect();
        log.counted = log.recalled.len();
        ids
    }

    /// The first caller's `prompt` shows whether the messages are a raw prompt with markers in it.
    fn extracted(&self, prompt: &[Token]) -> &Extracted {
        self.extracted.get_or_init(|| {
            let unmarked = self.without_markers(prompt);
            let messages = unmarked.as_deref().unwrap_or(&self.messages[..]);
            let (passages, origins): (Vec<_>, _) = passages::passages(messages).into_iter().unzip();
            Extracted { cue: cue::of_turn(messages), passages: passages.into(), origins }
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
        (is_marked && is_raw()).then(|| {
            let stretches = passages::between_markers(tokenizer, prompt).into_iter();
            stretches
                .map(|text| Message { role: message.role.clone(), text, ..Message::default() })
                .collect()
        })
    }
}

fn draft_of(Proposal { goal, decision, outcome, tags, snapshot }: Proposal) -> Draft {
    Draft { goal, decision, outcome, tags, snapshot, key: None }
}
