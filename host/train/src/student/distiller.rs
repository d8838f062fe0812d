//! The optimiser's loop, one step at a time.

use std::io;
use std::path::Path;
use std::time::Instant;

use serde_json::{Map, Value};
use ws_core::Token;
use ws_model::Weights;

use super::checkpoint::{self, Header, Reader};
use super::layers::Frame;
use super::loss::{self, HEAD_TOKENS, Mix, Terms};
use super::network::Network;
use super::passages::{Batch, Passages};
use super::{
    Log, Losses, Sample, Scores, Settings, Stage, StepTerms, alignment, control, identity,
    optimiser, preflight,
};
use crate::Error;

/// What a student is trained and judged on. Each stream is documents, one after another.
#[derive(Clone, Debug)]
pub struct Data {
    /// The stream to learn from.
    pub training: Vec<Token>,
    /// The stream to score on.
    pub held_out: Vec<Token>,
    /// The token that starts every passage that is cut from them.
    pub lead: Token,
}

/// A teacher, its student so far, and the log.
pub struct Distiller {
    teacher: Network,
    student: Network,
    data: Data,
    settings: Settings,
    identity: Map<String, Value>,
    log: Log,
    memory_mib: usize,
}

/// Runs both models from end to end, and sets the gradients of the student's loss.
fn follow(student: &mut Network, teacher: &Network, batch: &Batch, mix: Mix) -> Terms {
    let spec = student.source.spec.clone();
    let frame = Frame::new(&spec, batch.shape);
    let theirs =
        teacher.forward(&Frame::new(&teacher.source.spec, batch.shape), &batch.inputs, false);
    let own = student.forward(&frame, &batch.inputs, true);
    let (terms, pulls) = loss::judge((&*student, &own), (teacher, &theirs), &batch.targets, mix);
    student.backward(&frame, own, pulls);
    terms
}

impl Distiller {
    /// Checks everything, and then dequantises both models. It refuses to need over `memory_mib`.
    pub fn new(
        teacher: Weights,
        mut student: Weights,
        data: Data,
        settings: Settings,
        memory_mib: usize,
    ) -> Result<Self, Error> {
        settings.check()?;
        preflight::check_models(&teacher, &student, &settings)?;
        preflight::check_data(&data, &teacher.spec, &settings)?;
        let memory_mib = preflight::check_memory(&teacher, &student, &settings, memory_mib)?;
        let identity = identity::identity(&teacher, &student, &data, &settings);
        if settings.cut_mixing {
            student = control::cut_mixing(student);
        }
        let (teacher, student) = (Network::new(teacher), Network::new(student));
        Ok(Self { teacher, student, data, settings, identity, log: Log::default(), memory_mib })
    }

    /// About how much memory it takes at its peak.
    pub fn memory_mib(&self) -> usize {
        self.memory_mib
    }

    /// All that has been measured. It has an entry for each step taken.
    pub fn log(&self) -> &Log {
        &self.log
    }

    /// The student as it is now. What has been trained is in F32.
    pub fn student(&self) -> Weights {
        self.student.weights()
    }

    /// Trains on the next batch.
    pub fn step(&mut self) -> Result<Losses, Error> {
        // From a thread of the pool, each of the many parallel loops starts far sooner.
        rayon::scope(|_| self.descend())
    }

    fn descend(&mut self) -> Result<Losses, Error> {
        let (started, step, settings) = (Instant::now(), self.log.steps.len(), &self.settings);
        let Some(phase) = settings.phase_of(step) else {
            return Err(Error::Invalid("every step has been taken".to_owned()));
        };
        self.student.free(phase);
        let Data { training, lead, .. } = &self.data;
        let passages = Passages { stream: training, len: settings.context_in(phase), lead: *lead };
        let turns = settings.passages_in(step)..settings.passages_in(step + 1);
        let batch = passages.batch(&passages.shuffled(settings.seed, turns));

        let (loss, terms) = if step < settings.align_steps() {
            (alignment::align(&mut self.student, &self.teacher, batch.shape, &batch.inputs), None)
        } else {
            let mix = settings.mix(phase);
            let terms = follow(&mut self.student, &self.teacher, &batch, mix);
            (terms.total(mix), Some(terms))
        };
        let parameters = self.student.free_parameters();
        let (loss, gradient) = (loss as f32, optimiser::gradient_norm(&parameters));
        if !(loss.is_finite() && gradient.is_finite()) {
            return Err(Error::Diverged(step + 1));
        }
        optimiser::descend(parameters, settings, step, gradient);
        let terms = terms.map(|terms| StepTerms {
            cross_entropy: terms.cross_entropy as f32,
            soft_kl: terms.soft_kl as f32,
            cosine: terms.cosine as f32,
            router_kl: terms.router_kl as f32,
            kl: terms.kl as f32,
        });
        let losses = Losses { step: step + 1, phase, loss, terms, gradient };
        self.log.steps.push(losses);
        self.log.training_seconds += started.elapsed().as_secs_f64();
        Ok(losses)
    }

    /// Adds a point to the curve, if one is due and is not there yet.
    pub fn extend_curve(&mut self) -> Result<Option<Scores>, Error> {
        let (step, settings) = (self.log.steps.len(), &self.settings);
        let due = step.is_multiple_of(settings.curve_every) || settings.is_stage(step);
        if !due || self.log.curve.last().is_some_and(|point| point.step == step) {
            return Ok(None);
        }
        let scores = self.score(settings.curve_tokens)?;
        self.log.curve.push(scores);
        Ok(Some(scores))
    }

    /// Scores the held-out text, and logs that beside what the student wrote.
    pub fn add_stage(&mut self, samples: Vec<Sample>) -> Result<Stage, Error> {
        let phase = self.log.steps.last().map(|losses| losses.phase);
        let stage = Stage { phase, scores: self.score(self.settings.held_out_tokens)?, samples };
        self.log.stages.push(stage.clone());
        Ok(stage)
    }

    fn score(&self, most_tokens: usize) -> Result<Scores, Error> {
        let (len, step) = (self.settings.context, self.log.steps.len());
        let passages = Passages { stream: &self.data.held_out, len, lead: self.data.lead };
        let (chosen, mut terms) = (passages.spread(most_tokens), Terms::default());
        for part in chosen.chunks((HEAD_TOKENS / len).max(1)) {
            let batch = passages.batch(part);
            let (found, _) = rayon::scope(|_| {
                let [own, theirs] = [&self.student, &self.teacher].map(|network| {
                    let frame = Frame::new(&network.source.spec, batch.shape);
                    network.forward(&frame, &batch.inputs, false)
                });
                loss::judge_logits(
                    (&self.student, &own),
                    (&self.teacher, &theirs),
                    &batch.targets,
                    None,
                )
            });
            terms.add(&found, part.len() as f64 / chosen.len() as f64);
        }
        if !terms.kl.is_finite() {
            return Err(Error::Diverged(step));
        }
        // JSON has no infinity.
        let perplexity = |nats: f64| (nats.exp() as f32).min(f32::MAX);
        Ok(Scores {
            step,
            trained_tokens: self.settings.tokens_in(step),
            tokens: chosen.len() * len,
            kl: terms.kl as f32,
            perplexity: perplexity(terms.cross_entropy),
            teacher_perplexity: perplexity(terms.teacher_cross_entropy),
            agreement: terms.agreement as f32,
        })
    }

    /// Writes a checkpoint, replacing any old one whole.
    pub fn save(&mut self, path: &Path) -> Result<(), Error> {
        let parameters = self.student.free_parameters();
        let tensors = checkpoint::inventory(&parameters);
        let header = Header { identity: self.identity.clone(), log: self.log.clone(), tensors };
        checkpoint::write(path, &header, &parameters)
            .map_err(|cause| Error::Invalid(format!("cannot write {}: {cause}", path.display())))
    }

    /// Goes on from a checkpoint of the same models, data and settings. No step may have been taken.
    pub fn resume(mut self, path: &Path) -> Result<Self, Error> {
        let refuse =
            |cause: &str| Error::Invalid(format!("cannot resume from {}: {cause}", path.display()));
        let unreadable = |cause: io::Error| match cause.kind() {
            io::ErrorKind::UnexpectedEof => refuse("the file is cut short"),
            _ => refuse(&cause.to_string()),
        };
        let (header, reader) = Reader::open(path).map_err(unreadable)?;
        let differences = identity::differences(&header.identity, &self.identity).join("; ");
        if !differences.is_empty() {
            return Err(refuse(&format!("{differences}. Undo that, or choose another --out")));
        }
        if let Some(last) = header.log.steps.last() {
            self.student.free(last.phase);
        }
        let parameters = self.student.free_parameters();
        if header.tensors != checkpoint::inventory(&parameters) {
            return Err(refuse("its tensors are not this student's"));
        }
        reader.read(parameters).map_err(unreadable)?;
        Ok(Self { log: header.log, ..self })
    }
}
