//! `eval locomo`: what memory finds in real conversations, and what that is worth to the model.

mod data;
mod results;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use ws_chat::{Conversation, Message, Role};
use ws_memory::Scope;
use ws_runtime::config::extra::MemoryOptions;
use ws_runtime::recall::{MAX_WRITES, Memories};

use self::data::{Question, Sample};
use self::results::{Answer, Arm, Outcome, Results, f1};
use super::harness::Harness;
use super::tasks::item::with_system_prompt;
use super::{CommonArgs, parallel};
use crate::progress;

const INSTRUCTIONS: &str =
    "Answer the question about the conversation with a short phrase, not a sentence.";
/// The questions are asked this long after the last session.
const DELAY_SECONDS: i64 = 86_400;
/// About the most that a question takes with what it recalls.
const REQUEST_TOKENS: usize = 1200;
/// Each search uses several cores, so more at once would only wait.
const MAX_CONCURRENCY: usize = 8;

/// The flags of `eval locomo`.
#[derive(clap::Args)]
pub struct Args {
    /// Files of LoCoMo conversations. The wrong-memory control needs two conversations
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Have the model answer only this many questions, evenly spread. Evidence recall always covers
    /// all of them [default: all]
    #[arg(short, long)]
    n: Option<usize>,
    /// Store the messages without their speakers' names
    #[arg(long)]
    no_names: bool,
    /// An empty PostgreSQL database to store them in, in place of a temporary file
    #[arg(long, value_name = "URL")]
    database: Option<String>,
    #[command(flatten)]
    common: CommonArgs,
}

struct Run<'a> {
    harness: Harness,
    memories: Memories,
    samples: &'a [Sample],
}

/// Stores the conversations, asks their questions, and publishes the report.
pub fn run(args: Args) -> Result<()> {
    let mut samples = Vec::new();
    for file in &args.files {
        samples.extend(data::read(file)?);
    }
    let messages = samples
        .iter_mut()
        .flat_map(|sample| &mut sample.sessions)
        .flat_map(|session| &mut session.1);
    messages.filter(|_| args.no_names).for_each(|message| message.name = None);
    let setup = args.common.open(false, |_| ())?;
    let scratch = tempfile::tempdir().context("cannot make a folder for the store")?;
    let settings = ws_memory::Settings { url: args.database, ..setup.config.memory.clone() };
    let memories = Memories::new(scratch.path().join("memory.db"), settings);
    let is_empty = memories.store()?.owners()?.is_empty();
    anyhow::ensure!(is_empty, "--database: expected an empty database, found one with episodes");
    let run = Run { harness: Harness::start(&setup, None)?, memories, samples: &samples };
    (0..samples.len()).try_for_each(|sample| run.store(sample))?;

    let each = samples
        .iter()
        .enumerate()
        .flat_map(|(index, sample)| sample.questions.iter().map(move |question| (index, question)));
    let questions: Vec<(usize, &Question)> = each.collect();
    let bar = progress::items("searching", questions.len())?;
    let searched = questions
        .iter()
        .map(|&(sample, question)| run.search(sample, question).inspect(|_| bar.inc(1)));
    let mut outcomes: Vec<Outcome> = searched.collect::<Result<_>>()?;

    let count = args.n.unwrap_or(usize::MAX).min(questions.len());
    let asked: Vec<usize> = (0..count).map(|step| step * questions.len() / count).collect();
    let bar = progress::items("answering", count)?;
    let answer =
        |&index: &usize| run.answer(questions[index].0, questions[index].1).inspect(|_| bar.inc(1));
    let concurrency = run.harness.concurrency(REQUEST_TOKENS).min(MAX_CONCURRENCY);
    for (index, answers) in asked.iter().zip(parallel::map(&asked, concurrency, answer)?) {
        outcomes[*index].answers = answers;
    }
    Results::new(outcomes).report(&run.harness.run_info)?.publish(&setup.out)
}

fn scope(sample: usize) -> Result<Scope> {
    Ok(Scope::new("", &format!("locomo-{sample}"))?)
}

impl Run<'_> {
    fn store(&self, sample: usize) -> Result<()> {
        let Sample { name, sessions, .. } = &self.samples[sample];
        let bar = progress::items(&format!("storing {name}"), sessions.len())?;
        for (time, messages) in sessions {
            let options = MemoryOptions { time: *time, ..self.harness.memory_options() };
            for part in messages.chunks(MAX_WRITES / 8) {
                let history = Conversation { messages: part.to_vec(), ..Conversation::default() };
                self.harness
                    .session(&history, &self.memories, Some(scope(sample)?), options)?
                    .append()?;
            }
            bar.inc(1);
        }
        Ok(())
    }

    fn options(&self, sample: usize) -> MemoryOptions {
        let last = self.samples[sample].sessions.iter().map(|session| session.0).max().unwrap_or(0);
        MemoryOptions { write: false, time: last + DELAY_SECONDS, ..self.harness.memory_options() }
    }

    fn search(&self, sample: usize, question: &Question) -> Result<Outcome> {
        let started = Instant::now();
        let session = self.harness.session(
            &Conversation::default(),
            &self.memories,
            Some(scope(sample)?),
            self.options(sample),
        )?;
        let recalled = session.search(&question.text, i64::MIN..=i64::MAX)?;
        if let Some(warning) = session.warnings().first() {
            anyhow::bail!("{}", warning.message);
        }
        let found = question
            .evidence
            .iter()
            .filter(|sentence| recalled.iter().any(|passage| passage.text.contains(*sentence)));
        Ok(Outcome {
            conversation: self.samples[sample].name.clone(),
            question: question.text.clone(),
            category: question.category,
            expected: question.answer.clone(),
            evidence_recall: found.count() as f64 / question.evidence.len() as f64,
            search_ms: 1e3 * started.elapsed().as_secs_f64(),
            recalled,
            answers: Vec::new(),
        })
    }

    fn answer(&self, sample: usize, question: &Question) -> Result<Vec<Answer>> {
        let Self { harness, memories, samples } = self;
        let mut conversation = with_system_prompt(INSTRUCTIONS);
        conversation.messages.push(Message::new(Role::User, question.text.as_str()));
        let (options, other) = (self.options(sample), (sample + 1) % samples.len());
        let arms = [
            (Arm::NoMemory, sample, MemoryOptions { recall: false, ..options }),
            (Arm::LatentRecall, sample, options),
            (
                Arm::TextInPrompt,
                sample,
                MemoryOptions { prompt_tokens: harness.hooks.max_entries, ..options },
            ),
            (Arm::WrongMemory, other, options),
        ];
        let answer = |(arm, memory, options)| {
            let session =
                harness.session(&conversation, memories, Some(scope(memory)?), options)?;
            let reply =
                harness.reply(harness.prepare_with_memory(&conversation, &session)?)?.0.content;
            Ok(Answer { arm, f1: f1(&reply, &question.answer), reply })
        };
        arms.into_iter()
            .filter(|&(arm, ..)| arm != Arm::WrongMemory || other != sample)
            .map(answer)
            .collect()
    }
}
