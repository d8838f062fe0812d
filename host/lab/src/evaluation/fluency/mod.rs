//! `fluency-guard`: the same forced tokens through the plain model and the hooked one.

mod quiz;
mod results;

use std::sync::mpsc::channel;

use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use rand::Rng;
use rand::rngs::StdRng;
use ws_chat::{Message, Role};
use ws_core::Token;
use ws_engine::{ControlHandle, HookConfig, TraceStep};
use ws_runtime::recall;

use self::quiz::{Choice, Question};
use self::results::Results;
use super::harness::{Harness, stated};
use super::tasks::facts::Fact;
use super::tasks::item::with_system_prompt;
use super::{Setup, parallel};
use crate::progress;

/// The default prose to score. `evals/data/README.md` has its credits.
pub const PROSE: &str = include_str!("../../../../../evals/data/guard.txt");

/// One arm of the experiment: a configuration of the hooks.
struct Arm {
    name: &'static str,
    hooks: HookConfig,
    /// Whether the virtual cache is filled with irrelevant episodes.
    is_filled: bool,
}

/// A reply that the model is made to write, one step for each token.
struct Script {
    tokens: Vec<Token>,
    /// A quiz's questions. A passage has none.
    choices: Vec<Choice>,
}

/// The result of one script in one arm.
struct ScriptResult {
    /// A passage's mean negative log-likelihood; none for a quiz.
    loss: Option<f64>,
    marks: Vec<bool>,
    steps: usize,
    /// The rest are sums over those steps.
    gate_open: usize,
    recalled_entries: usize,
    synthesised_entries: usize,
}

/// Scores `prose` and the quizzes in each arm, publishes the report, and fails past a limit.
pub fn run(setup: &Setup, prose: &str) -> Result<()> {
    let harness = Harness::start(setup, None)?;
    let mut scripts = passages(setup, &harness.encode(prose)?)?;
    scripts.extend(quizzes(setup)?);
    let longest = scripts.iter().map(|script| script.tokens.len()).max().unwrap_or(0);
    let steps: usize = scripts.iter().map(|script| script.tokens.len()).sum();
    let numbered: Vec<(usize, &Script)> = scripts.iter().enumerate().collect();
    // Each episode has pages of its own, so a full cache takes more than its entries.
    let concurrency = harness.concurrency(longest + 2 * harness.hooks.max_entries + 128);

    let mut runs = Vec::new();
    for arm in arms(&harness, longest) {
        let progress = progress::items(arm.name, steps)?;
        let work = |&(number, script): &(usize, &Script)| {
            run_script(&harness, &arm, script, &mut setup.seed.item("episodes", number), &progress)
        };
        runs.push((arm.name, parallel::map(&numbered, concurrency, work)?));
    }
    ensure!(
        harness.runtime.engine.stats().squeezes == 0,
        "the KV pool was too small to keep all of the virtual KV; raise kv.pool_mib"
    );

    let results = Results::new(setup.plan.fluency, harness.hooks.max_entries, &runs);
    results.report(&harness.run_info)?.publish(&setup.out)?;
    results.verdict()
}

/// The arms to run. The first is the plain model, which is the baseline.
fn arms(harness: &Harness, longest: usize) -> Vec<Arm> {
    // The episodes must outlast each script, or the cache would not stay full.
    let lasting =
        HookConfig { ttl_steps: harness.hooks.ttl_steps.max(longest as u32 + 1), ..harness.hooks };
    let mut arms = vec![
        Arm { name: "unhooked", hooks: HookConfig::OFF, is_filled: false },
        Arm { name: "hooked", hooks: lasting, is_filled: true },
    ];
    if harness.runtime.workspace().is_some_and(|workspace| workspace.adapter.is_some()) {
        let unadapted = HookConfig { kv_append: false, residual_delta: false, ..lasting };
        arms.push(Arm { name: "adapter-only", hooks: harness.hooks, is_filled: false });
        arms.push(Arm { name: "episodes-only", hooks: unadapted, is_filled: true });
    }
    arms
}

/// One passage from each of as many equal stretches of the prose.
fn passages(setup: &Setup, prose: &[Token]) -> Result<Vec<Script>> {
    let length = setup.plan.fluency.passage_tokens;
    let count = setup.plan.fluency.prose_tokens.div_ceil(length);
    let (expected, found) = (count * length, prose.len());
    ensure!(found >= expected, "expected at least {expected} tokens of prose, found {found}");
    let stretch = found / count;
    let passage = |number: usize| {
        let offset = setup.seed.item("prose", number).random_range(0..=stretch - length);
        let tokens = prose[number * stretch + offset..][..length].to_vec();
        Script { tokens, choices: Vec::new() }
    };
    Ok((0..count).map(passage).collect())
}

fn quizzes(setup: &Setup) -> Result<Vec<Script>> {
    let plan = &setup.plan.fluency;
    let question = |number| Question::random(&mut setup.seed.item("quiz", number), number);
    let questions: Vec<Question> = (0..plan.qa_items).map(question).collect();
    let script = |questions: &[Question]| -> Result<Script> {
        let (tokens, choices) = quiz::write(&setup.checkpoint.tokenizer, questions)?;
        Ok(Script { tokens, choices })
    };
    questions.chunks(plan.items_per_quiz).map(script).collect()
}

/// Broadcasts episodes of a few facts each, up to exactly the cap.
fn fill(harness: &Harness, control: &ControlHandle, rng: &mut StdRng) -> Result<()> {
    let mut room = harness.hooks.max_entries;
    while room > 0 {
        let count = rng.random_range(2..=8);
        let facts: Vec<String> = Fact::random(rng, count).iter().map(Fact::statement).collect();
        let mut episode =
            recall::as_recalled(&harness.runtime.tokenizer, &stated(&facts.join(" ")), usize::MAX)?;
        episode.tokens.truncate(room);
        room -= episode.tokens.len().max(1);
        control.broadcast(episode)?;
    }
    Ok(())
}

fn run_script(
    harness: &Harness,
    arm: &Arm,
    script: &Script,
    rng: &mut StdRng,
    progress: &ProgressBar,
) -> Result<ScriptResult> {
    let is_prose = script.choices.is_empty();
    let ask = match is_prose {
        true => "Write a passage from a novel.",
        false => "Write short questions, each with its right answer.",
    };
    let mut conversation = with_system_prompt("You are a helpful assistant.");
    conversation.messages.push(Message::new(Role::User, ask));
    let mut request = harness.prepare_forced(&conversation, arm.hooks, &script.tokens)?;
    let (sender, marks) = channel();
    if !is_prose {
        let choices = script.choices.iter().copied().collect();
        let control = request.control.clone();
        let controller = quiz::grader(control.clone(), choices, sender);
        request.controllers = vec![ws_engine::Link { control, controller }];
    }
    if arm.is_filled {
        fill(harness, &request.control, rng)?;
    }
    let (logprobs, outcome) = harness.run(request, || progress.inc(1))?;

    ensure!(
        logprobs.iter().map(|each| &each.token).eq(&script.tokens),
        "expected the model to take {} forced tokens, found {} tokens; is its context too short?",
        script.tokens.len(),
        logprobs.len()
    );
    let steps = &outcome.trace.steps;
    let cap = arm.hooks.max_entries;
    let least = steps.iter().map(|step| step.recalled_entries).min().unwrap_or(0);
    ensure!(
        !arm.is_filled || least == cap,
        "expected {cap} recalled entries at every step, found {least}; lower \
         retention.virt_kv_max_tokens_per_layer to what the model's context holds"
    );
    let is_open = |step: &&TraceStep| {
        let strength = step.gate.unwrap_or(arm.hooks.strength);
        arm.hooks != HookConfig::OFF && (strength.kv > 0.0 || strength.residual > 0.0)
    };
    let losses = logprobs.iter().map(|each| -f64::from(each.logprob));
    Ok(ScriptResult {
        loss: is_prose.then(|| super::statistics::mean(losses)),
        marks: marks.try_iter().collect(),
        steps: steps.len(),
        gate_open: steps.iter().filter(is_open).count(),
        recalled_entries: steps.iter().map(|step| step.recalled_entries).sum(),
        synthesised_entries: steps.iter().map(|step| step.synthesised_entries).sum(),
    })
}
