//! Questions with four options, made from templates, and the controller that grades them.

use std::collections::VecDeque;
use std::sync::mpsc::Sender;

use anyhow::{Context, Result};
use rand::Rng;
use rand::rngs::StdRng;
use ws_core::Token;
use ws_core::policy::{Fault, Tick};
use ws_engine::ControlHandle;
use ws_engine::Controller;
use ws_tokenizer::Tokenizer;

use crate::evaluation::tasks::facts::{NAMES, shuffled};
use crate::observer::Observer;

const COLORS: [&str; 8] = ["red", "blue", "green", "yellow", "black", "white", "brown", "pink"];
const THINGS: [&str; 8] = ["cup", "hat", "door", "chair", "box", "coat", "lamp", "book"];
const ANIMALS: [&str; 8] = ["horse", "dog", "cat", "sheep", "rabbit", "goat", "mouse", "lion"];
const PLACES: [(&str, &str); 8] = [
    ("Paris", "France"),
    ("London", "England"),
    ("Rome", "Italy"),
    ("Berlin", "Germany"),
    ("Madrid", "Spain"),
    ("Vienna", "Austria"),
    ("Dublin", "Ireland"),
    ("Athens", "Greece"),
];
const JOBS: [(&str, &str); 8] = [
    ("bakes bread", "baker"),
    ("teaches children", "teacher"),
    ("flies planes", "pilot"),
    ("grows wheat", "farmer"),
    ("treats patients", "doctor"),
    ("writes novels", "writer"),
    ("sings songs", "singer"),
    ("cooks meals", "chef"),
];
const OPTIONS: usize = 4;

/// A question that stops just before its answer.
pub struct Question {
    text: String,
    /// The right one first.
    options: [&'static str; OPTIONS],
}

impl Question {
    /// Cycles through the templates: comprehension, two of knowledge, negation, and binding.
    pub fn random(rng: &mut StdRng, number: usize) -> Self {
        let ([name, ..], [thing, other, ..]) = (shuffled(rng, NAMES), shuffled(rng, THINGS));
        let (colors, animals) = (shuffled(rng, COLORS), shuffled(rng, ANIMALS));
        let (places, jobs) = (shuffled(rng, PLACES), shuffled(rng, JOBS));
        let ([color, second, ..], [animal, not, ..]) = (colors, animals);
        let (city, work) = (places[0].0, jobs[0].0);
        let (text, answers) = match number % 5 {
            0 => (
                format!("{name} took a {color} {thing} to {city}. What color was it? It was"),
                colors,
            ),
            1 => (
                format!("{name} lives in {city}. Which country is that in? It is in"),
                places.map(|(_, country)| country),
            ),
            2 => (
                format!("{name} {work} in {city}. What is the job? {name} is a"),
                jobs.map(|(_, job)| job),
            ),
            3 => (
                format!("{name} has a {animal}, not a {not}. What does {name} have? {name} has a"),
                animals,
            ),
            _ => {
                let mut facts = [format!("{thing} is {color}"), format!("{other} is {second}")];
                facts.rotate_left(rng.random_range(0..2));
                let facts = facts.join(" and the ");
                (format!("The {facts}. What color is the {thing}? The {thing} is"), colors)
            }
        };
        Self { text, options: std::array::from_fn(|option| answers[option]) }
    }
}

/// The step at which a question's options first differ, and each option's token there.
#[derive(Clone, Copy)]
pub struct Choice {
    step: usize,
    tokens: [Token; OPTIONS],
}

impl Choice {
    /// Whether the right option outranks the others in `ranked`, which is sorted best first.
    fn is_correct(&self, ranked: &[(Token, f32)]) -> bool {
        let best = ranked.iter().map(|&(token, _)| token).find(|token| self.tokens.contains(token));
        best.is_some_and(|best| !self.tokens[1..].contains(&best))
    }
}

/// The questions one to a line, each with its right answer, and where each is decided.
pub fn write(tokenizer: &Tokenizer, questions: &[Question]) -> Result<(Vec<Token>, Vec<Choice>)> {
    let (mut quiz, mut choices) = (Vec::new(), Vec::new());
    for Question { text, options } in questions {
        let lines = options.iter().map(|option| tokenizer.encode(&format!("{text} {option}.\n")));
        let lines: Vec<Vec<Token>> = lines.collect::<Result<_, _>>()?;
        let shortest = lines.iter().map(Vec::len).min().unwrap_or(0);
        let first_difference = (0..shortest)
            .find(|&at| lines.iter().any(|line| line[at] != lines[0][at]))
            .with_context(|| format!("the tokenizer cannot tell {options:?} apart"))?;
        let tokens = std::array::from_fn(|option| lines[option][first_difference]);
        choices.push(Choice { step: quiz.len() + first_difference, tokens });
        quiz.extend_from_slice(&lines[0]);
    }
    Ok((quiz, choices))
}

/// A controller that sends whether the model ranks each question's right option first.
pub fn grader(
    control: ControlHandle,
    mut choices: VecDeque<Choice>,
    marks: Sender<bool>,
) -> Box<dyn Controller> {
    let on_step = move |now: Tick| -> Result<(), Fault> {
        let Some(choice) = choices.pop_front_if(|choice| choice.step == now.step as usize) else {
            return Ok(());
        };
        let correct = choice.is_correct(&control.top(u8::MAX)?);
        marks.send(correct).map_err(|_| Fault("the marks are no longer wanted".into()))
    };
    Box::new(Observer { name: "fluency-guard", on_step })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_question_is_decided_where_its_options_part() {
        let question = || Question { text: "Q".into(), options: ["ab", "ac", "ad", "ae"] };
        let tokenizer = Tokenizer::of_bytes(&[], &[], None);
        let (quiz, choices) = write(&tokenizer, &[question(), question()]).unwrap();
        assert_eq!(quiz, tokenizer.encode("Q ab.\nQ ab.\n").unwrap());
        assert_eq!((choices[1].step, choices[1].tokens), (9, [98, 99, 100, 101]));
    }

    #[test]
    fn the_right_option_must_be_ranked_and_beat_every_other() {
        let is_correct = |tokens: [Token; OPTIONS], ranked: &[Token]| {
            let ranked: Vec<_> = ranked.iter().map(|&token| (token, 0.0_f32)).collect();
            Choice { step: 0, tokens }.is_correct(&ranked)
        };
        assert!(is_correct([1, 2, 3, 4], &[9, 1, 2]));
        assert!(!is_correct([1, 2, 3, 4], &[3, 1]) && !is_correct([1, 2, 3, 4], &[9]));
        assert!(!is_correct([1, 1, 3, 4], &[1]));
    }
}
