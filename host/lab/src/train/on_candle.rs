//! Runs the embedded trainer.

use anyhow::Result;
use ws_model::adapter_file;
use ws_train::{Evaluation, Gating, Losses, Trainer};

use super::{Args, Fitted, Task, print};
use crate::progress;

/// Trains, and writes the adapter.
pub(super) fn train(Task { args, checkpoint, data, hooking }: Task<'_>) -> Result<Fitted> {
    let bar = progress::steps("reading tokens", 1)?;
    let report = |done: usize, total: usize| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    };
    let mut trainer =
        Trainer::new(&checkpoint.weights, data, hooking, args.training.clone(), report)?;
    drop(bar);
    let (steps, evaluations) = fit(&mut trainer, args)?;
    adapter_file::save(&trainer.workspace()?, &args.out, &checkpoint.weights, &checkpoint.name)?;
    Ok(Fitted { steps, evaluations, controller: trainer.controller()?, hardware: None })
}

fn fit(trainer: &mut Trainer, args: &Args) -> Result<(Vec<Losses>, Vec<Evaluation>)> {
    let (mut steps, mut evaluations) = (Vec::new(), vec![trainer.evaluate(Gating::Off)?]);
    print(&evaluations[0]);
    let bar = progress::steps("training", args.training.steps)?;
    for step in 1..=args.training.steps {
        let losses = trainer.step()?;
        bar.set_message(format!("loss {:.3}, anchor KL {:.4}", losses.reply, losses.anchor_kl));
        bar.inc(1);
        steps.push(losses);
        let due = args.evaluate_every.is_some_and(|every| step.is_multiple_of(every as usize));
        if due || step == args.training.steps {
            for gating in [Gating::FirstStep, Gating::Open] {
                let evaluation = trainer.evaluate(gating)?;
                bar.suspend(|| print(&evaluation));
                evaluations.push(evaluation);
            }
        }
    }
    Ok((steps, evaluations))
}
