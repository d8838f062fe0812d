//! Has the PyTorch trainer fit the adapter.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use ws_core::WorkspaceShape;
use ws_model::{adapter_file, export};
use ws_runtime::config::{self, Device, ModelConfig};
use ws_train::{Evaluation, FittedController, Losses, StepPrediction};

use super::{Fitted, Task, print};
use crate::pytorch::job::{self, Hardware, JobFolder, Precision};
use crate::pytorch::{Event, Python};

const RESULTS: &str = "results.json";

#[derive(Deserialize)]
struct Results {
    steps: Vec<Losses>,
    evaluations: Vec<Evaluation>,
    hardware: Value,
    predictions: Vec<Vec<StepPrediction>>,
    held_out_predictions: Vec<Vec<StepPrediction>>,
}

/// Trains, and checks the adapter that was written as the server would.
pub(super) fn train(task: Task<'_>, model: &ModelConfig, python: &Python) -> Result<Fitted> {
    let (args, weights) = (task.args, &task.checkpoint.weights);
    task.hooking.check(&weights.spec)?;
    task.data.check(&weights.spec)?;
    let inputs = JobFolder::temporary()?;
    let job = inputs.job(describe(&task, model, &inputs)?)?;
    python.run("adapter", &job, 1, |event| {
        if let Event::Evaluated { evaluation } = event {
            print(&evaluation);
        }
        Ok(())
    })?;
    adapter_file::load(&args.out, weights)?;

    let text = fs::read(inputs.path().join(RESULTS)).context("the trainer left no results")?;
    let Results { steps, evaluations, hardware, predictions, held_out_predictions } =
        serde_json::from_slice(&text).context("cannot read the trainer's results")?;
    let controller =
        FittedController::fit(&predictions, &held_out_predictions, args.training.seed)?;
    Ok(Fitted { steps, evaluations, controller, hardware: Some(hardware) })
}

/// The job. It trains on the weights as they are stored, whatever `model.quantize` says.
fn describe(task: &Task<'_>, model: &ModelConfig, inputs: &JobFolder) -> Result<Value> {
    let Task { args, checkpoint, data, hooking } = task;
    let (stored, origin) = export::open(model.checkpoint().0)?;
    let base = BTreeMap::from(adapter_file::base_metadata(&stored.weights, &checkpoint.name));
    let hardware = Hardware {
        device: match model.device {
            Device::Auto => "auto".to_owned(),
            Device::Cpu => "cpu".to_owned(),
            Device::Cuda(ordinal) => format!("cuda:{ordinal}"),
        },
        precision: (model.precision == config::Precision::F32).then_some(Precision::F32),
        memory_mib: args.training.memory_mib,
    };
    let mut settings = serde_json::to_value(&args.training)?;
    if let Value::Object(fields) = &mut settings {
        fields.remove("memory_mib");
    }
    let WorkspaceShape { probe_dim, slots, slot_dim, iterations } = hooking.shape;
    Ok(json!({
        "model": inputs.model("model", &origin, &stored.weights)?,
        "data": data,
        "hooks": {
            "layers": hooking.layers,
            "probe_dim": probe_dim,
            "slots": slots,
            "slot_dim": slot_dim,
            "iterations": iterations,
            "nvirt": hooking.nvirt,
            "max_write_ratio": hooking.max_write_ratio,
        },
        "settings": settings,
        "evaluate_every": args.evaluate_every,
        "out": job::absolute(&args.out)?,
        "base": base,
        "results": RESULTS,
        "hardware": hardware,
    }))
}
