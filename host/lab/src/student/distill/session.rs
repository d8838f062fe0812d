//! The distillation loop: steps, evaluations and checkpoints, from the last logged step on.

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use serde_json::json;
use ws_model::export::{self, Origin};
use ws_train::student::{Distiller, Phase, Scores};

use super::folder::Folder;
use super::generation::Prompts;
use super::{Args, CONTROL_NOTICE, curve};
use crate::progress;

/// A distillation that is ready for its next step.
pub struct Session<'a> {
    pub args: &'a Args,
    /// The trainer, either new or resumed.
    pub distiller: Distiller,
    /// The output folder, which has a checkpoint of the distiller's current state.
    pub folder: Folder,
    /// The student's configuration and tokenizer files.
    pub origin: Origin,
    /// The prompts that the student answers after each phase.
    pub prompts: Prompts,
    /// The teacher's name.
    pub teacher: String,
}

fn describe(scores: &Scores) -> String {
    format!(
        "KL {:.3}, perplexity {:.1} (teacher {:.1}), top-1 agreement {:.1}% on {} held-out tokens",
        scores.kl,
        scores.perplexity,
        scores.teacher_perplexity,
        100.0 * scores.agreement,
        scores.tokens
    )
}

impl Session<'_> {
    /// Trains to the end, and makes the folder a model.
    pub fn run(mut self) -> Result<()> {
        let args = self.args;
        let (settings, first) = (&args.training, self.distiller.log().steps.len());
        if settings.cut_mixing {
            println!("{CONTROL_NOTICE}");
        }
        let bar = progress::steps("distilling", settings.steps())?.with_position(first as u64);
        bar.reset_eta();
        self.evaluate_and_save(&bar, false)?;
        for step in first + 1..=settings.steps() {
            let losses = self.distiller.step()?;
            bar.set_prefix(format!("phase {}", losses.phase));
            bar.set_message(match losses.terms {
                Some(terms) => format!(
                    "loss {:.3}: cross-entropy {:.2}, KL {:.2}, cosine {:.3}",
                    losses.loss, terms.cross_entropy, terms.soft_kl, terms.cosine
                ),
                None => format!("aligning layers: error {:.3}", losses.loss),
            });
            bar.inc(1);
            self.evaluate_and_save(&bar, step.is_multiple_of(args.checkpoint_every as usize))?;
        }
        drop(bar);

        self.report()?;
        let last = settings.phases().last().unwrap_or(Phase::A);
        self.folder.publish(last)?;
        let what = if settings.cut_mixing { "the control" } else { "the student" };
        println!(
            "wrote {}: {what} after phase {last}, with report.json and curve.svg",
            args.out.display()
        );
        Ok(())
    }

    /// Runs the evaluations that are due and not yet logged. The checkpoint is saved last, so if it
    /// records a stage, that stage's folder is complete.
    fn evaluate_and_save(&mut self, bar: &ProgressBar, save: bool) -> Result<()> {
        let log = self.distiller.log();
        let (step, last) = (log.steps.len(), log.steps.last().copied());
        let logged = log.stages.last().is_some_and(|stage| stage.scores.step == step);
        let staged = self.args.training.is_stage(step) && !logged;
        if let (Some(point), Some(losses)) = (self.distiller.extend_curve()?, last) {
            let seconds = self.distiller.log().training_seconds;
            let what = if losses.terms.is_some() { "loss" } else { "alignment error" };
            let line = format!(
                "step {step}, {seconds:.0} s: {what} {:.3}; {}",
                losses.loss,
                describe(&point)
            );
            bar.suspend(|| println!("{line}"));
        }
        if staged {
            self.stage(last.map(|losses| losses.phase), bar)?;
        }
        if staged || save {
            self.distiller.save(&self.folder.checkpoint())?;
            self.report()?;
        }
        Ok(())
    }

    /// Writes the student, has the engine run it, and scores it.
    fn stage(&mut self, phase: Option<Phase>, bar: &ProgressBar) -> Result<()> {
        bar.set_message("evaluating");
        let path = self.folder.student(phase);
        self.folder.remove_student(phase)?;
        export::write_folder(&path, &self.origin, &self.distiller.student(), &|_, _| {})?;
        let samples = self
            .prompts
            .run(&path)
            .with_context(|| format!("cannot generate with {}", path.display()))?;
        let when = match phase {
            Some(phase) => format!("after phase {phase}, in {}", path.display()),
            None => {
                self.folder.remove_student(None)?;
                "at the start".to_owned()
            }
        };
        let stage = self.distiller.add_stage(samples)?;
        bar.suspend(|| {
            println!("{when}: {}", describe(&stage.scores));
            for sample in &stage.samples {
                println!("  {:?} -> {:?}", sample.prompt, sample.reply);
            }
        });
        Ok(())
    }

    fn report(&self) -> Result<()> {
        let (log, settings) = (self.distiller.log(), &self.args.training);
        let report = json!({
            "version": 1,
            "control": settings.cut_mixing.then_some(CONTROL_NOTICE),
            "teacher": self.teacher,
            "settings": settings,
            "finished": log.steps.len() == settings.steps(),
            "trained_tokens": settings.tokens_in(log.steps.len()),
            "training_seconds": log.training_seconds,
            "stages": log.stages,
            "curve": log.curve,
            "steps": log.steps,
        });
        self.folder.write("report.json", &format!("{report:#}\n"))?;
        self.folder.write("curve.svg", &curve::svg(log, settings)?)
    }
}
