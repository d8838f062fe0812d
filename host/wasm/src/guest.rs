//! One version of a guest, and its instances as the engine sees them.

use std::sync::Arc;

use ws_core::policy::{Fault, Message, Strength, Tick};
use ws_core::reply::ReasoningMarkup;
use ws_engine::{Branch, ControlHandle, Controller, Gate, Search, SearchHandle, Searcher};
use ws_tokenizer::Tokenizer;

use crate::assets::Assets;
use crate::call::{Export, Facts, Imports, Outcome};
use crate::instance::Instance;
use crate::journal::{Journal, Journaled, JournaledImports};
use crate::linked::WorldIndices;
use crate::live::LiveImports;
use crate::program::Program;
use crate::saes::Saes;
use crate::{Admission, Episode, Error, Hit, Kind, Limits, Recorder};

/// The built-ins whose work in a step is tiny, whatever their options.
const TRIVIAL: [&str; 2] = ["default", "best-of"];

/// The sequence that a guest is started on. Its guests may share clones of one context.
#[derive(Clone)]
pub struct Context {
    /// What the guest reads and changes.
    pub control: ControlHandle,
    /// For `encode`, `special` and `spell`.
    pub tokenizer: Arc<Tokenizer>,
    /// None if the model's format has no reasoning.
    pub reasoning: Option<Arc<ReasoningMarkup>>,
    /// The conversation.
    pub messages: Arc<[Message]>,
    /// Where to record the run, if anywhere.
    pub recorder: Option<Recorder>,
}

/// A guest's code, assets and limits as they were at one moment. Reloads do not change it.
pub struct Guest {
    pub(crate) name: Arc<str>,
    pub(crate) program: Arc<Program>,
    pub(crate) assets: Arc<Assets>,
    pub(crate) saes: Saes,
    pub(crate) limits: Limits,
}

impl Guest {
    /// The name that requests use.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The WIT world that it implements.
    pub fn kind(&self) -> Kind {
        self.program.kind
    }

    /// The SHA-256 of its file, in hex.
    pub fn sha256(&self) -> &str {
        &self.program.sha256
    }

    /// One SHA-256 of its assets' names and contents, in hex; none if it has no assets.
    pub fn assets_sha256(&self) -> Option<&str> {
        self.assets.sha256()
    }

    /// A line for each file in its assets' folders, which are too large to hash. It changes with the file.
    pub fn sae_files(&self) -> Vec<String> {
        self.saes.files()
    }

    /// Whether it is a controller that branches the reply.
    pub fn is_searcher(&self) -> bool {
        self.program.linked().is_ok_and(|linked| matches!(linked.world, WorldIndices::Search(_)))
    }

    /// Whether it imports `rewind`.
    pub fn can_rewind(&self) -> bool {
        self.imports_any(&["rewind"])
    }

    /// Whether it imports a function that reads or changes activations.
    pub fn uses_activations(&self) -> bool {
        self.imports_any(&[
            "residual",
            "probe",
            "slots",
            "steer",
            "gain",
            "offer",
            "set-edits",
            "watch",
        ])
    }

    /// Whether it imports a function that reads the probes or the slots.
    pub fn reads_slots(&self) -> bool {
        self.imports_any(&["probe", "slots", "signal"])
    }

    fn imports_any(&self, names: &[&str]) -> bool {
        self.program.linked().is_ok_and(|linked| linked.imports_any(names))
    }

    /// Makes an instance and runs its `start` on `options`, a JSON object. It blocks.
    pub fn start_controller(
        &self,
        context: Context,
        options: &str,
    ) -> Result<Box<dyn Controller>, Error> {
        Ok(Box::new(self.start(Kind::Controller, context, options)?))
    }

    /// Like [`Self::start_controller`], for one that runs beside a guest that can rewind or fork.
    pub fn start_journaled(
        self: &Arc<Self>,
        context: Context,
        options: &str,
    ) -> Result<Box<dyn Controller>, Error> {
        Ok(Box::new(self.journaled(Kind::Controller, context, options)?))
    }

    /// Like [`Self::start_gate`], for one that runs beside a guest that can fork.
    pub fn start_journaled_gate(
        self: &Arc<Self>,
        context: Context,
        options: &str,
    ) -> Result<Box<dyn Gate>, Error> {
        Ok(Box::new(self.journaled(Kind::Gate, context, options)?))
    }

    /// Like [`Self::start_controller`], for a searcher.
    pub fn start_search(&self, context: Context, options: &str) -> Result<Search, Error> {
        let handle = SearchHandle::new(context.control.clone());
        let imports = LiveImports { search: Some(handle.clone()), ..self.live_imports(&context) };
        let searcher = Box::new(self.start_on(Kind::Controller, context, options, imports)?);
        Ok(Search { handle, searcher })
    }

    /// Like [`Self::start_controller`], for a gate.
    pub fn start_gate(&self, context: Context, options: &str) -> Result<Box<dyn Gate>, Error> {
        Ok(Box::new(self.start(Kind::Gate, context, options)?))
    }

    /// Like [`Self::start_controller`], for a memory policy.
    pub fn start_memory_policy(
        &self,
        context: Context,
        options: &str,
    ) -> Result<MemoryPolicy, Error> {
        self.start(Kind::MemoryPolicy, context, options).map(MemoryPolicy)
    }

    fn live_imports(&self, context: &Context) -> LiveImports {
        let Context { control, tokenizer, reasoning, .. } = context.clone();
        LiveImports {
            control,
            search: None,
            reasoning,
            tokenizer,
            assets: self.assets.clone(),
            saes: self.saes.for_request(),
        }
    }

    fn journaled(
        self: &Arc<Self>,
        kind: Kind,
        context: Context,
        options: &str,
    ) -> Result<Journaled, Error> {
        let journal = Journal::new(Export::Start { options: options.into() }, &self.limits);
        let imports = JournaledImports { live: self.live_imports(&context), journal };
        let instance = self.start_on(kind, context, options, imports.clone())?;
        Ok(Journaled { guest: self.clone(), instance, imports })
    }

    fn start(&self, kind: Kind, context: Context, options: &str) -> Result<Instance, Error> {
        let imports = self.live_imports(&context);
        self.start_on(kind, context, options, imports)
    }

    fn start_on(
        &self,
        kind: Kind,
        context: Context,
        options: &str,
        imports: impl Imports + 'static,
    ) -> Result<Instance, Error> {
        let (name, found) = (self.name(), self.kind());
        if found != kind {
            return Err(Error::Invalid(format!("expected a {kind}, but `{name}` is a {found}")));
        }
        let Context { control, tokenizer, messages, recorder, .. } = context;
        let facts = Facts {
            seed: control.seed(),
            vocab_size: control.vocab_size(),
            hidden_size: control.hidden_size(),
            hooked_layers: control.hooked_layers(),
            messages,
        };
        let writer = recorder.map(|recorder| {
            recorder.begin(name, kind, self.sha256(), &self.limits, &facts, tokenizer)
        });
        let mut instance =
            Instance::new(self.name.clone(), self.program.linked()?, self.limits, facts)?;
        instance.is_trivial = self.program.is_built_in() && TRIVIAL.contains(&name);
        instance.connect(Box::new(imports), writer);
        match instance.invoke(&Export::Start { options: options.into() }) {
            Outcome::Refused(message) => Err(Error::Refused { kind, name: name.into(), message }),
            Outcome::Fault(cause) => Err(Error::Failed { name: name.into(), cause }),
            _ => Ok(instance),
        }
    }
}

impl Controller for Instance {
    fn name(&self) -> &str {
        &self.name
    }

    fn step(&mut self, now: Tick) -> Result<(), Fault> {
        self.invoke(&Export::Step(now)).done()
    }

    fn finish(&mut self, reason: &str, reply: &Message) -> Result<(), Fault> {
        self.invoke(&Export::Finish { reason: reason.into(), reply: reply.clone() }).done()
    }

    fn is_trivial(&self) -> bool {
        self.is_trivial
    }

    fn reads_device(&self) -> bool {
        self.reads_device
    }
}

impl Searcher for Instance {
    fn name(&self) -> &str {
        &self.name
    }

    fn explore(&mut self, branches: &[Branch]) -> Result<(), Fault> {
        self.invoke(&Export::Explore(branches.iter().map(Into::into).collect())).done()
    }

    fn finish(&mut self, reason: &str, reply: &Message) -> Result<(), Fault> {
        Controller::finish(self, reason, reply)
    }

    fn is_trivial(&self) -> bool {
        self.is_trivial
    }
}

impl Gate for Instance {
    fn name(&self) -> &str {
        &self.name
    }

    fn open(&mut self, now: Tick) -> Result<Strength, Fault> {
        match self.invoke(&Export::Open(now)) {
            Outcome::Strength { kv, residual } => Ok(Strength { kv: kv.0, residual: residual.0 }),
            other => Err(other.into_fault()),
        }
    }

    fn is_trivial(&self) -> bool {
        self.is_trivial
    }

    fn reads_device(&self) -> bool {
        self.reads_device
    }
}

/// A started memory policy. Its calls block, and each has a step's budget.
pub struct MemoryPolicy(Instance);

impl MemoryPolicy {
    /// How to store `proposed`, given the stored episodes most like it; none drops it.
    pub fn admit(
        &mut self,
        proposed: Episode,
        nearest: Vec<Hit>,
    ) -> Result<Option<Admission>, Fault> {
        match self.0.invoke(&Export::Admit { proposed, nearest }) {
            Outcome::Admission(admission) => Ok(admission),
            other => Err(other.into_fault()),
        }
    }

    /// Scores a hit for recall; 0 leaves it out.
    pub fn weigh(&mut self, found: Hit) -> Result<f32, Fault> {
        self.score(&Export::Weigh(found))
    }

    /// How much an episode is worth keeping.
    pub fn worth(&mut self, stored: Episode) -> Result<f32, Fault> {
        self.score(&Export::Worth(stored))
    }

    fn score(&mut self, export: &Export) -> Result<f32, Fault> {
        match self.0.invoke(export) {
            Outcome::Score(score) => Ok(score.0),
            other => Err(other.into_fault()),
        }
    }
}
