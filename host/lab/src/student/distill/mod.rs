//! `ws-host student distill`: trains a student to follow its teacher.

mod curve;
mod documents;
mod folder;
mod prompts;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ws_chat::{ChatFormat, FormatOptions};
use ws_model::export;
use ws_train::student::{self, Data, Phase, Settings};

use self::documents::Documents;
use self::folder::Folder;
use crate::pytorch::job::{self, Hardware, JobFolder, Precision};
use crate::pytorch::{Event, Python, package};
use crate::train::replies::Renderer;

const EXAMPLES: &str = r#"The data is plain text, or JSONL in which each line is one of these:
  {"text": "A document."}
  {"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello!"}]}
--out becomes the trained student, with report.json and curve.svg. The student after each phase is in
phase-a, phase-b and phase-c there. After a crash or Ctrl-C, run the same command again to resume.
It needs a Python with PyTorch and transformers, which WS_PYTHON may name.

Examples:
  ws-host student distill --teacher MODEL --student fresh --data text.jsonl --out trained
  ws-host serve --model trained"#;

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
    /// Refuse to start if a process needs more MiB than this [default: 12288, or a GPU's free memory]
    #[arg(long, value_name = "N")]
    memory_mib: Option<usize>,
    /// auto, cpu, cuda or cuda:N. Each further process takes the next GPU
    #[arg(long, default_value = "auto")]
    device: String,
    /// The type of frozen weights and of products [default: bf16 on a GPU, f32 on the CPU]
    #[arg(long, value_enum)]
    precision: Option<Precision>,
    /// Processes that share each batch, under torchrun
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    processes: u16,
    /// Shard the trained tensors over the processes, even if each could hold them all
    #[arg(long)]
    shard: bool,
    /// Compile the TPA and KDA layers and the loss with torch.compile, which delays the first steps
    #[arg(long)]
    compile: bool,
    /// Do not train, but write the job and the trainer's code here, for torchrun on several nodes
    #[arg(long, value_name = "DIR", conflicts_with = "processes")]
    write_job: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Training (a resumed run must keep these)")]
    training: Settings,
}

/// Reads the data, has the trainer go from the start or from a checkpoint, and writes the results.
pub fn run(args: Args) -> Result<()> {
    args.training.check()?;
    // These come first, so that their errors show before any download.
    let documents = Documents::read(&args.data)?;
    let held_out = args.held_out.as_deref().map(Documents::read).transpose()?;
    Folder::check(&args.out)?;
    if let Some(path) = &args.write_job {
        let inputs = JobFolder::lasting(path)?;
        let job = inputs.job(describe(&args, documents, held_out, &inputs)?)?;
        package::write(path)?;
        println!(
            "on each node, run: PYTHONPATH={} torchrun FLAGS -m ws_train distill {}",
            job::absolute(path)?,
            job::absolute(&job)?
        );
        return Ok(());
    }
    let (python, inputs) = (Python::find()?, JobFolder::temporary()?);
    let job = inputs.job(describe(&args, documents, held_out, &inputs)?)?;

    let folder = Folder::lock(&args.out)?;
    if let Err(error) = train(&args, &python, &job, inputs, &folder) {
        folder.discard_if_unused();
        return Err(error);
    }
    let last = args.training.phases().last().unwrap_or(Phase::A);
    folder.publish(last)?;
    let what = if args.training.cut_mixing { "the control" } else { "the student" };
    println!(
        "wrote {}: {what} after phase {last}, with report.json and curve.svg",
        args.out.display()
    );
    Ok(())
}

/// Runs the trainer, and draws the curve whenever it reports.
fn train(
    args: &Args,
    python: &Python,
    job: &Path,
    inputs: JobFolder,
    folder: &Folder,
) -> Result<()> {
    let mut inputs = Some(inputs);
    python.run("distill", job, args.processes.into(), |event| {
        match event {
            // A converted teacher may be as large as the checkpoint that needs the disk next.
            Event::Loaded => drop(inputs.take()),
            Event::Reported => {
                let log: curve::Log = serde_json::from_str(&folder.read("report.json")?)?;
                folder.write("curve.svg", &curve::svg(&log, &args.training)?)?;
            }
            _ => {}
        }
        Ok(())
    })
}

/// Checks the models and the data, writes the job's inputs, and returns the job.
fn describe(
    args: &Args,
    documents: Documents,
    held_out: Option<Documents>,
    inputs: &JobFolder,
) -> Result<Value> {
    let (student, student_origin) = export::open(&args.student)
        .with_context(|| format!("cannot load the student {}", args.student))?;
    let (teacher, teacher_origin) = export::open(&args.teacher)
        .with_context(|| format!("cannot load the teacher {}", args.teacher))?;

    let (family, tokenizer) = (teacher.weights.spec.family, teacher.tokenizer.clone());
    // Today's date in a prompt would keep a run from being resumed tomorrow.
    let options = FormatOptions { date: Some(String::new()) };
    let chat = ChatFormat::new(tokenizer.clone(), family, options);
    let renderer =
        Renderer { chat, tokenizer, family, context_length: usize::MAX, reply_tokens: usize::MAX };
    let data = tokenise(args, &documents, held_out.as_ref(), &renderer)?;
    let prompts = prompts::tokenise(&args.prompt, documents.has_conversations(), &renderer)?;
    drop((documents, held_out));

    let settings = &args.training;
    student::check_models(&teacher.weights, &student.weights, settings)?;
    student::check_data(&data, &teacher.weights.spec, settings)?;
    let (device, precision, memory_mib) = (args.device.clone(), args.precision, args.memory_mib);
    let hardware = Hardware { device, precision, memory_mib };
    Ok(json!({
        "teacher": inputs.model("teacher", &teacher_origin, &teacher.weights)?,
        "student": inputs.model("student", &student_origin, &student.weights)?,
        "teacher_name": teacher.name,
        "data": inputs.tokens("data.bin", &data.training)?,
        "held_out": inputs.tokens("held-out.bin", &data.held_out)?,
        "lead": data.lead,
        "prompts": prompts,
        "reply_tokens": args.reply_tokens,
        "stop_tokens": teacher.tokenizer.stop_tokens(),
        "out": job::absolute(&args.out)?,
        "checkpoint_every": args.checkpoint_every,
        "identity": student::identity(&teacher.weights, &student.weights, &data, settings),
        "settings": settings,
        "hardware": hardware,
        "shard": args.shard,
        "compile": args.compile,
    }))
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
