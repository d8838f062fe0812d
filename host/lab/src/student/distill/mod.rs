//! `ws-host student distill`: trains a student to follow its teacher.

mod curve;
mod documents;
mod folder;
mod generation;
mod session;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use ws_chat::{ChatFormat, FormatOptions};
use ws_model::{Checkpoint, LoadOptions, export};
use ws_train::student::{Data, Distiller, Settings};

use self::documents::Documents;
use self::folder::Folder;
use self::generation::Prompts;
use self::session::Session;
use crate::train::replies::Renderer;

const EXAMPLES: &str = r#"The data is plain text, or JSONL in which each line is one of these:
  {"text": "A document."}
  {"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello!"}]}
--out becomes the trained student, with report.json and curve.svg. The student after each phase is in
phase-a, phase-b and phase-c there. After a crash or Ctrl-C, run the same command again to resume.

Examples:
  ws-host student distill --teacher MODEL --student fresh --data text.jsonl --out trained
  ws-host serve --model trained"#;

const CONTROL_NOTICE: &str = "This is only a control: no token can read another. Compare a real \
                              student's scores with it, and do not serve it.";

/// The flags of `student distill`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A GGUF file, a Hugging Face folder or a hub id
    #[arg(long, value_name = "MODEL")]
    teacher: String,
    /// A folder from `student init`, or from an earlier distillation
    #[arg(long, value_name = "DIR")]
    student: String,
    /// The text to train on
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// The folder to write: new, empty, or that of an unfinished run
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Text to judge the student on, instead of the end of the data
    #[arg(long, value_name = "FILE", conflicts_with = "held_out_percent")]
    held_out: Option<PathBuf>,
    /// The share of the data that is kept out of training; never less than a passage
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u8).range(0..=90))]
    held_out_percent: u8,
    /// What the student answers after each phase, or continues if the data has no conversations; may be repeated
    #[arg(long, value_name = "TEXT")]
    prompt: Vec<String>,
    /// The most tokens that it writes for each
    #[arg(long, value_name = "N", default_value_t = 40, value_parser = clap::value_parser!(u16).range(1..=4096))]
    reply_tokens: u16,
    /// Steps between checkpoints; each phase also ends with one
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    checkpoint_every: u32,
    /// Refuse to start if the models, the optimiser and a batch need more MiB than this
    #[arg(long, value_name = "N", default_value_t = 12288)]
    memory_mib: usize,
    #[command(flatten, next_help_heading = "Training (a resumed run must keep these)")]
    training: Settings,
}

/// Reads the data, trains from the start or from a checkpoint, and writes the results.
pub fn run(args: Args) -> Result<()> {
    keep_freed_memory();
    args.training.check()?;
    // The files are read first, so that their errors show before any download.
    let documents = Documents::read(&args.data)?;
    let held_out = args.held_out.as_deref().map(Documents::read).transpose()?;
    Folder::check(&args.out)?;
    let (student, origin) = export::open(&args.student)
        .with_context(|| format!("cannot load the student {}", args.student))?;
    let teacher = Checkpoint::open(&args.teacher, &LoadOptions::default())
        .with_context(|| format!("cannot load the teacher {}", args.teacher))?;

    let (family, tokenizer) = (teacher.weights.spec.family, teacher.tokenizer.clone());
    // Today's date in a prompt would keep a run from being resumed tomorrow.
    let options = FormatOptions { date: Some(String::new()) };
    let chat = ChatFormat::new(tokenizer.clone(), family, options);
    let renderer =
        Renderer { chat, tokenizer, family, context_length: usize::MAX, reply_tokens: usize::MAX };
    let data = tokenise(&args, &documents, held_out.as_ref(), &renderer)?;
    let prompts = Prompts::new(
        &args.prompt,
        documents.has_conversations(),
        &renderer,
        args.reply_tokens.into(),
    )?;
    drop((documents, held_out));

    let (settings, data_tokens) = (args.training.clone(), data.training.len());
    let mut distiller =
        Distiller::new(teacher.weights, student.weights, data, settings, args.memory_mib)?;
    let folder = Folder::lock(&args.out)?;
    if folder.checkpoint().exists() {
        distiller = distiller.resume(&folder.checkpoint())?;
        println!("resuming after step {}", distiller.log().steps.len());
    } else {
        distiller.save(&folder.checkpoint())?;
    }
    let steps = args.training.steps();
    println!(
        "{steps} steps read {} tokens from data that has {data_tokens}, in about {} MiB of memory",
        args.training.tokens_in(steps),
        distiller.memory_mib()
    );
    Session { args: &args, distiller, folder, origin, prompts, teacher: teacher.name }.run()
}

fn tokenise(
    args: &Args,
    documents: &Documents,
    held_out: Option<&Documents>,
    renderer: &Renderer,
) -> Result<Data> {
    let mut training = documents.tokens(renderer)?;
    let held_out = match held_out {
        Some(documents) => documents.tokens(renderer)?,
        None => {
            let (found, context) = (training.len(), args.training.context);
            ensure!(
                found >= 2 * context,
                "{}: expected at least {} tokens, for a passage to train on and one to hold out, found {found}",
                args.data.display(),
                2 * context
            );
            training
                .split_off(found - context.max(found * usize::from(args.held_out_percent) / 100))
        }
    };
    let lead = renderer.tokenizer.bos().or(renderer.tokenizer.eos()).unwrap_or_default();
    Ok(Data { training, held_out, lead })
}

/// Each step frees hundreds of megabytes that the next one needs again. glibc would hand them back
/// to the system, and then take a page fault for every 4 KiB.
fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes no pointer, and no other thread has been started.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, -1);
    }
}
