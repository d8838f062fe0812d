//! Joins the traits to the real host. Only [`export!`](crate::export) refers to this module.
//!
//! Every world of `ws:host` exports `lifecycle`, and one crate can bind an export only once. So
//! the worlds are bound in parts: `base` has what they share, and each other part has one export.
//! A part's exports are described only where its macro is used, and imports that are never called
//! are dropped, so a module adds up to exactly one world.

pub(crate) mod imports;

use std::any::Any;
use std::cell::RefCell;
use std::marker::PhantomData;

use serde::de::DeserializeOwned;

use self::base::exports::ws::host::lifecycle;
use self::controller::exports::ws::host::control;
use self::gate::exports::ws::host::gating;
use self::memory_policy::exports::ws::host::curation;
use self::memory_policy::ws::host::episodes;
use self::searcher::exports::ws::host::search;
use self::searcher::ws::host::branches;
use crate::branches::{Branch, Ending, Id};
use crate::{Controller, Episode, Gate, Hit, MemoryPolicy, Result, Searcher, Tick, guest};

pub mod base {
    wit_bindgen::generate!({
        path: "../../wit",
        inline: "package ws:guest;
            world base {
                import ws:host/request@1.0.0;
                import ws:host/observe@1.0.0;
                import ws:host/decode@1.0.0;
                import ws:host/workspace@1.0.0;
                import ws:host/memory@1.0.0;
                import ws:host/reply@1.0.0;
                import ws:host/activations@1.0.0;
                export ws:host/lifecycle@1.0.0;
            }",
        generate_all,
        pub_export_macro: true,
    });
}

pub mod controller {
    wit_bindgen::generate!({
        path: "../../wit",
        inline: "package ws:guest; world controller { export ws:host/control@1.0.0; }",
        generate_all,
        pub_export_macro: true,
    });
}

pub mod searcher {
    wit_bindgen::generate!({
        path: "../../wit",
        inline: "package ws:guest; world searcher { export ws:host/search@1.0.0; }",
        generate_all,
        pub_export_macro: true,
    });
}

pub mod gate {
    wit_bindgen::generate!({
        path: "../../wit",
        inline: "package ws:guest; world gate { export ws:host/gating@1.0.0; }",
        generate_all,
        pub_export_macro: true,
    });
}

pub mod memory_policy {
    wit_bindgen::generate!({
        path: "../../wit",
        inline: "package ws:guest; world memory-policy { export ws:host/curation@1.0.0; }",
        generate_all,
        pub_export_macro: true,
    });
}

thread_local! {
    static INSTANCE: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
}

fn start<O: DeserializeOwned, G: 'static>(
    options: &str,
    start: impl FnOnce(O) -> Result<G>,
) -> Result<(), String> {
    // A trap carries no text, so the message goes ahead of it as a note.
    std::panic::set_hook(Box::new(|panic| {
        let mut message = panic.payload_as_str().unwrap_or("panicked").to_owned();
        if let Some(place) = panic.location() {
            message = format!("{message} (at {place})");
        }
        crate::request::note("panic", message);
    }));
    let instance: Box<dyn Any> = Box::new(guest::start(options, start)?);
    INSTANCE.set(Some(instance));
    Ok(())
}

fn with_instance<G: 'static, R>(call: impl FnOnce(&mut G) -> R) -> R {
    INSTANCE.with_borrow_mut(|instance| {
        let instance = instance.as_mut().and_then(|instance| instance.downcast_mut::<G>());
        call(instance.expect("the host calls `start` first"))
    })
}

fn episode(lent: &episodes::Episode) -> Episode {
    Episode {
        goal: lent.goal(),
        decision: lent.decision(),
        outcome: lent.outcome(),
        tags: lent.tags(),
        role: lent.role(),
        name: lent.name(),
        time: lent.time(),
        continues: lent.continues(),
        age_seconds: lent.age_seconds(),
        recalls: lent.recalls(),
        importance: lent.importance(),
    }
}

fn hit(lent: &episodes::Hit) -> Hit {
    Hit {
        episode: episode(&lent.episode()),
        cue: lent.cue(),
        similarity: lent.similarity(),
        overlap: lent.overlap(),
        relevance: lent.relevance(),
    }
}

pub struct AsController<G>(PhantomData<G>);

impl<G: Controller> lifecycle::Guest for AsController<G> {
    fn start(options: String) -> Result<(), String> {
        start(&options, G::start)
    }
}

impl<G: Controller> control::Guest for AsController<G> {
    fn step(control::Tick { step, token, logprob, entropy }: control::Tick) {
        with_instance(|guest: &mut G| guest.step(Tick { step, token, logprob, entropy }));
    }

    fn finish(reason: String) {
        with_instance(|guest: &mut G| guest.finish(&reason));
    }
}

fn branch(branches::Branch { id, length, logprob, next }: branches::Branch) -> Branch {
    let (drawn, ended) = match next {
        branches::Next::Drawn(branches::Tick { step, token, logprob, entropy }) => {
            (Some(Tick { step, token, logprob, entropy }), None)
        }
        branches::Next::Ended(branches::Ending::Stop) => (None, Some(Ending::Stop)),
        branches::Next::Ended(branches::Ending::Length) => (None, Some(Ending::Length)),
        branches::Next::Ended(branches::Ending::Halt) => (None, Some(Ending::Halt)),
    };
    Branch { id: Id(id), length, logprob, drawn, ended }
}

pub struct AsSearcher<G>(PhantomData<G>);

impl<G: Searcher> lifecycle::Guest for AsSearcher<G> {
    fn start(options: String) -> Result<(), String> {
        start(&options, G::start)
    }
}

impl<G: Searcher> search::Guest for AsSearcher<G> {
    fn explore(branches: Vec<branches::Branch>) {
        let branches: Vec<Branch> = branches.into_iter().map(branch).collect();
        with_instance(|guest: &mut G| guest.explore(&branches));
    }

    fn finish(reason: String) {
        with_instance(|guest: &mut G| guest.finish(&reason));
    }
}

pub struct AsGate<G>(PhantomData<G>);

impl<G: Gate> lifecycle::Guest for AsGate<G> {
    fn start(options: String) -> Result<(), String> {
        start(&options, G::start)
    }
}

impl<G: Gate> gating::Guest for AsGate<G> {
    fn open(gating::Tick { step, token, logprob, entropy }: gating::Tick) -> gating::Strength {
        let strength =
            with_instance(|guest: &mut G| guest.open(Tick { step, token, logprob, entropy }));
        gating::Strength { kv: strength.kv, residual: strength.residual }
    }
}

pub struct AsMemoryPolicy<G>(PhantomData<G>);

impl<G: MemoryPolicy> lifecycle::Guest for AsMemoryPolicy<G> {
    fn start(options: String) -> Result<(), String> {
        start(&options, G::start)
    }
}

impl<G: MemoryPolicy> curation::Guest for AsMemoryPolicy<G> {
    fn admit(
        proposed: &episodes::Episode,
        nearest: Vec<episodes::Hit>,
    ) -> Option<curation::Admission> {
        let nearest: Vec<Hit> = nearest.iter().map(hit).collect();
        let answer = with_instance(|guest: &mut G| guest.admit(&episode(proposed), &nearest))?;
        Some(curation::Admission { importance: answer.importance, supersedes: answer.supersedes })
    }

    fn weigh(found: &episodes::Hit) -> f32 {
        with_instance(|guest: &mut G| guest.weigh(&hit(found)))
    }

    fn worth(stored: &episodes::Episode) -> f32 {
        with_instance(|guest: &mut G| guest.worth(&episode(stored)))
    }
}
