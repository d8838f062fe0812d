//! Text that is recalled before generation, on every kind of layer.

use ws_core::policy::{Memory, RecallReply, Recalled};
use ws_core::{BackendOptions, ModelSpec, StudentSpec, Token};
use ws_engine::*;

use crate::support::*;

fn families() -> [ModelSpec; 3] {
    [dense_spec(), spec(), StudentSpec::default().of(&spec())]
}

/// Answers every cue with the same text.
struct Always(Recalled);

impl Memory for Always {
    fn recall(&mut self, _: String, reply: RecallReply) {
        reply(Ok(self.0.clone()));
    }

    fn evicted(&mut self, tokens: Vec<Token>) {
        assert!(!tokens.contains(&RECALLED), "recalled text is not the request's own");
    }

    fn fork(&self) -> Box<dyn Memory> {
        Box::new(Self(self.0.clone()))
    }
}

/// No prompt of seed 0 holds this token.
const RECALLED: Token = 999;

fn recalling(request: Request, recall_at: usize, text: Recalled) -> Request {
    request.control.recall(String::new()).unwrap();
    Request { recall_at, memory: Some(Box::new(Always(text))), ..request }
}

#[test]
fn it_equals_that_text_in_the_prompt() {
    for spec in families() {
        let backend = BackendOptions { max_step_tokens: 24, ..Default::default() };
        let engine = start_on(&spec, backend, EngineOptions::default());
        for at in [0, 32, 45, 169] {
            let latent = recalling(request(&engine, prompt(0, 170), 40), at, text(2, 7));
            latent.control.broadcast(text(1, 150)).unwrap();
            latent.control.steer(1, direction(3)).unwrap();
            let spelled =
                [&prompt(0, 170)[..at], &prompt(1, 150), &prompt(2, 7), &prompt(0, 170)[at..]]
                    .concat();
            let spelled = request(&engine, spelled, 40);
            spelled.control.steer(1, direction(3)).unwrap();
            let (expected, found) = (run(&engine, spelled), run(&engine, latent));
            assert_same(&found.reply, &expected.reply);
            assert_eq!(found.outcome.trace.steps[0].recalled_entries, 157);
            assert!(found.outcome.cached_tokens < 170);
        }
        let cold = start_on(&spec, BackendOptions::default(), EngineOptions::default());
        let plain = |engine| run(engine, request(engine, prompt(0, 170), 5)).reply;
        assert_same(&plain(&engine), &plain(&cold));
    }
}

#[test]
fn a_scored_prompt_has_one_score_for_each_of_its_own_tokens() {
    for spec in families() {
        let engine = start_on(&spec, BackendOptions::default(), EngineOptions::default());
        let scoring = |tokens| Request { score_prompt: true, ..request(&engine, tokens, 0) };
        for at in [0, 20] {
            let found = run(&engine, recalling(scoring(prompt(0, 50)), at, text(1, 30))).prompt;
            let spelled = [&prompt(0, 50)[..at], &prompt(1, 30), &prompt(0, 50)[at..]].concat();
            assert_eq!(Vec::from_iter(found.iter().map(|scored| scored.token)), prompt(0, 50)[1..]);
            assert_same(&found[at..], &run(&engine, scoring(spelled)).prompt[at + 30..]);
        }
    }
}

#[test]
fn the_history_stays_cached_whatever_each_turn_recalls() {
    for spec in families() {
        let engine = start_on(&spec, BackendOptions::default(), EngineOptions::default());
        for turn in 1..6 {
            let (history, own) = (100 * turn as usize, prompt(0, 100 * turn + 50));
            let found = run(&engine, recalling(request(&engine, own, 4), history, text(turn, 90)));
            assert_eq!(found.outcome.cached_tokens, (history - 100) / 32 * 32, "turn {turn}");
        }
    }
}

#[test]
fn it_slides_out_without_being_taken_for_the_requests_own_text() {
    for spec in families() {
        let options = EngineOptions { context_length: Some(256), keep_first: 32, ..slides() };
        let engine = start_on(&spec, BackendOptions::default(), options);
        let mut sliding = request(&engine, prompt(0, 100), 400);
        sliding.sampling.logit_bias = vec![(RECALLED, -100.0)];
        let text = Recalled { tokens: vec![RECALLED; 40], features: Vec::new() };
        let found = run(&engine, recalling(sliding, 60, text));
        assert!(found.reply.len() == 400 && found.outcome.evicted_tokens > 200);
    }
}
