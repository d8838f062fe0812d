//! Runs one item under each condition.

use anyhow::{Result, ensure};
use serde::Serialize;
use ws_chat::{Conversation, Message, Reply, Role};
use ws_engine::Request;
use ws_memory::Scope;
use ws_runtime::config::extra::MemoryOptions;
use ws_runtime::recall::{self, Memories, RecallReport};

use crate::evaluation::harness::{Harness, stated};
use crate::evaluation::tasks::item::{Item, Step};
use crate::evaluation::tasks::{Condition, Task};

/// How an item went under one condition.
#[derive(Serialize)]
pub struct Trial {
    /// Whether every step was answered correctly within the budget.
    pub solved: bool,
    /// Whether the first search for the needed fact found it; none if there was no such search. A
    /// changed fact must also be the last that the model reads.
    pub retrieved: Option<bool>,
    /// Requests that repeated a step.
    pub retries: usize,
    pub attempts: Vec<Attempt>,
}

/// One request.
#[derive(Serialize)]
pub struct Attempt {
    pub step: usize,
    pub expected: String,
    /// The answer, or the call's arguments.
    pub reply: String,
    pub right: bool,
    /// What the model was given, in the prompt or as virtual KV.
    pub recalled: Vec<String>,
    /// As `usage` counts them: those that were evicted are included.
    pub prompt_tokens: usize,
    /// The prompt tokens that text retrieval added.
    pub added_tokens: usize,
    pub evicted_tokens: usize,
    /// Recalled entries that the first step saw.
    pub virtual_entries: usize,
}

/// Runs the items of one task.
pub struct TaskRunner<'a> {
    pub harness: &'a Harness,
    pub memories: &'a Memories,
    pub task: Task,
    /// The most requests that a trial may make.
    pub budget: usize,
}

/// The state of one item while it runs.
struct ItemRun<'a> {
    runner: &'a TaskRunner<'a>,
    item: &'a Item,
    /// The memory scope that holds the item's earlier requests, if it has any.
    scope: Option<Scope>,
    /// `[steps][attempts]`: what the retriever found. The conditions that differ from latent recall
    /// only in how they show it use these, which pairs them exactly and embeds nothing again.
    found: Vec<Vec<Vec<RecallReport>>>,
}

impl TaskRunner<'_> {
    /// Runs an item under each condition. `number` names its memory namespace.
    pub fn run_item(
        &self,
        number: usize,
        item: &Item,
        conditions: &[Condition],
    ) -> Result<Vec<(Condition, Trial)>> {
        let mut run =
            ItemRun { runner: self, item, scope: None, found: vec![Vec::new(); item.steps.len()] };
        if !item.earlier.is_empty() && conditions.iter().any(|condition| condition.retrieves()) {
            run.scope = Some(Scope::new("", &format!("{}-{number}", self.task.name()))?);
            run.send_earlier_requests()?;
        }
        let mut conditions = conditions.to_vec();
        conditions.sort_by_key(|&condition| condition != Condition::LatentRecall);
        conditions.into_iter().map(|condition| Ok((condition, run.trial(condition)?))).collect()
    }

    fn read_only_options(&self) -> MemoryOptions {
        MemoryOptions { write: false, ..self.harness.memory_options() }
    }
}

impl ItemRun<'_> {
    fn send_earlier_requests(&self) -> Result<()> {
        for statement in &self.item.earlier {
            let mut conversation = self.item.opening.clone();
            conversation.messages.push(Message::new(Role::User, statement.as_str()));
            self.use_memory(
                &conversation,
                MemoryOptions { recall: false, ..self.runner.harness.memory_options() },
            )?;
        }
        Ok(())
    }

    /// Makes a request for its reads and writes alone, and returns what it recalled.
    fn use_memory(
        &self,
        conversation: &Conversation,
        options: MemoryOptions,
    ) -> Result<Vec<RecallReport>> {
        let TaskRunner { harness, memories, .. } = *self.runner;
        let session = harness.session(conversation, memories, self.scope.clone(), options)?;
        let request = harness.prepare_with_memory(conversation, &session)?;
        let (reply, outcome) = harness.reply(Request { max_tokens: Some(1), ..request })?;
        session.commit(&reply.content, Some(&outcome.snapshot), outcome.proposals)?;
        Ok(session.recalled())
    }

    fn trial(&mut self, condition: Condition) -> Result<Trial> {
        let item = self.item;
        let mut conversation = item.opening.clone();
        if condition == Condition::FullContext && !item.earlier.is_empty() {
            conversation.messages.push(Message::new(Role::User, item.earlier.join("\n")));
            conversation.messages.push(Message::new(Role::Assistant, "I have noted these facts."));
        }
        let mut trial = Trial { solved: false, retrieved: None, retries: 0, attempts: Vec::new() };
        for (index, step) in item.steps.iter().enumerate() {
            conversation.messages.extend_from_slice(&step.before);
            for retry in 0.. {
                if trial.attempts.len() == self.runner.budget {
                    return Ok(trial);
                }
                step.add_prompt(&mut conversation);
                let (attempt, reply) = self.attempt(&conversation, condition, index, retry)?;
                conversation.messages.extend(step.follow_up(&reply));
                if step.needs_memory && condition.retrieves() {
                    let holds_it = |text: &String| text.contains(step.expected.as_str());
                    let skipped = if self.runner.task == Task::ChangingFacts {
                        attempt.recalled.len().saturating_sub(1)
                    } else {
                        0
                    };
                    trial
                        .retrieved
                        .get_or_insert(attempt.recalled.iter().skip(skipped).any(holds_it));
                }
                let right = attempt.right;
                trial.retries += usize::from(retry > 0);
                trial.attempts.push(attempt);
                if right {
                    break;
                }
            }
        }
        Ok(Trial { solved: true, ..trial })
    }

    /// What the retriever found at this try of a step, or at the latest one before it.
    fn retrieve(
        &mut self,
        conversation: &Conversation,
        step: usize,
        retry: usize,
    ) -> Result<Vec<RecallReport>> {
        if self.found[step].is_empty() {
            let texts = self.use_memory(conversation, self.runner.read_only_options())?;
            self.found[step].push(texts);
        }
        let tries = &self.found[step];
        Ok(tries[retry.min(tries.len() - 1)].clone())
    }

    fn attempt(
        &mut self,
        conversation: &Conversation,
        condition: Condition,
        index: usize,
        retry: usize,
    ) -> Result<(Attempt, Reply)> {
        let (runner, item) = (self.runner, self.item);
        let (harness, step): (&Harness, &Step) = (runner.harness, &item.steps[index]);
        let mut recalled = match condition {
            Condition::TextRetrieval | Condition::HookedLayers => {
                self.retrieve(conversation, index, retry)?
            }
            Condition::WrongEpisode if step.needs_memory => stated(&item.wrong).into(),
            _ => Vec::new(),
        };
        let hooks = match condition {
            Condition::HookedLayers => harness.recall_at(&harness.run_info.hooked_layers),
            _ => harness.hooks,
        };
        let (mut request, session) = if condition == Condition::LatentRecall {
            let (scope, options) = (self.scope.clone(), runner.read_only_options());
            let session = harness.session(conversation, runner.memories, scope, options)?;
            (harness.prepare_with_memory(conversation, &session)?, Some(session))
        } else {
            (harness.prepare(conversation, hooks)?, None)
        };
        let whole_length = |request: &Request| request.prompt.len() + request.evicted;
        let sent_tokens = whole_length(&request);
        if condition == Condition::TextRetrieval {
            let mut enriched = conversation.clone();
            recall::put_in_conversation(
                &harness.runtime.tokenizer,
                &mut enriched,
                &recalled,
                usize::MAX,
            )?;
            request = harness.prepare(&enriched, hooks)?;
        } else {
            harness.broadcast(&request.control, &recalled)?;
        }

        let prompt_tokens = whole_length(&request);
        let (reply, outcome) = harness.reply(request)?;
        if let Some(session) = session {
            recalled = session.recalled();
            self.found[index].push(recalled.clone());
        }
        let must_evict =
            step.needs_memory && runner.task.slides() && condition != Condition::FullContext;
        ensure!(
            !must_evict || outcome.evicted_tokens > 0,
            "a prompt of {prompt_tokens} tokens was not cut to the window, so it tests no recall"
        );
        let attempt = Attempt {
            step: index,
            expected: step.expected.clone(),
            reply: reply.calls.first().map_or(&reply.content, |call| &call.arguments).clone(),
            right: step.is_right(&reply),
            recalled: recalled.into_iter().map(|recalled| recalled.text).collect(),
            prompt_tokens,
            added_tokens: prompt_tokens.saturating_sub(sent_tokens),
            evicted_tokens: outcome.evicted_tokens,
            virtual_entries: outcome.trace.steps.first().map_or(0, |step| step.recalled_entries),
        };
        Ok((attempt, reply))
    }
}
