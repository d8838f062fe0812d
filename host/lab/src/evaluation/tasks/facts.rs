//! Made-up facts, and the small talk that pushes them out of a window.

use anyhow::Result;
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::{SliceRandom, index};
use ws_chat::{Message, Role};
use ws_tokenizer::Tokenizer;

/// There are more names than an item has facts, so each fact can have its own.
pub const NAMES: [&str; 32] = [
    "Alice", "Bruno", "Clara", "Diego", "Elena", "Farid", "Greta", "Hugo", "Irene", "Jonas",
    "Karin", "Lucas", "Marta", "Nadia", "Oscar", "Priya", "Quentin", "Rosa", "Samuel", "Tara",
    "Ursula", "Victor", "Wendy", "Xavier", "Yusuf", "Zoe", "Amir", "Bella", "Conrad", "Daria",
    "Emil", "Fiona",
];

const ATTRIBUTES: [&str; 12] = [
    "locker code",
    "room number",
    "phone extension",
    "ticket number",
    "badge number",
    "invoice number",
    "permit number",
    "seat number",
    "account number",
    "flight number",
    "order number",
    "door code",
];

/// Filler turns. They hold no name or number, so they cannot answer a question.
const SMALL_TALK: [(&str, &str); 6] = [
    (
        "How do I make good tea?",
        "Warm the pot first, and use fresh water that has only just boiled. Let black tea stand \
         for a few minutes, and give green tea cooler water and less time. Take the leaves out \
         before you pour, or the last cup will be bitter.",
    ),
    (
        "Why is the sky blue?",
        "Sunlight holds every color, and the air scatters the short blue waves far more than the \
         long red ones. That scattered light reaches the eye from all over the sky. At sunset the \
         light crosses more air, so mostly red is left.",
    ),
    (
        "How should I care for a fern?",
        "Keep it out of direct sun, in a room that is not too dry. Water it whenever the top of \
         the soil feels dry, and let the rest drain away. Brown tips usually mean that the air \
         needs more moisture.",
    ),
    (
        "What helps with falling asleep?",
        "Go to bed at the same hour each night, in a room that is cool, dark and quiet. Avoid \
         coffee after lunch and bright screens late in the evening. If sleep does not come, read \
         something calm for a while.",
    ),
    (
        "How do I keep bread fresh?",
        "Store it at room temperature, cut side down, in a cloth or a paper bag. The fridge makes \
         it go stale sooner. Slice and freeze whatever you will not eat within a few days, and \
         toast it straight from frozen.",
    ),
    (
        "What causes the tides?",
        "The moon pulls on the oceans, and raises a bulge of water on each side of the earth. A \
         coast passes through both bulges as the earth turns. The sun adds its own pull, so tides \
         are strongest at full and new moon.",
    ),
];

/// A number that belongs to someone.
#[derive(Clone, Copy, Debug)]
pub struct Fact {
    pub name: &'static str,
    pub attribute: &'static str,
    /// Four digits, so that it cannot be guessed.
    pub value: usize,
}

impl Fact {
    /// At most 32 facts, with no name and no value twice.
    pub fn random(rng: &mut StdRng, count: usize) -> Vec<Self> {
        let values = index::sample(rng, 9000, count);
        let names = shuffled(rng, NAMES);
        let fact = |(value, name): (usize, &'static str)| Self {
            name,
            attribute: pick(rng, &ATTRIBUTES),
            value: 1000 + value,
        };
        values.into_iter().zip(names).map(fact).collect()
    }

    /// Another fact about the same person, with this value.
    pub fn sibling(self, rng: &mut StdRng, value: usize) -> Self {
        let [first, second, ..] = shuffled(rng, ATTRIBUTES);
        Self { attribute: if first == self.attribute { second } else { first }, value, ..self }
    }

    /// The words before the value.
    pub fn lead(&self) -> String {
        format!("The {} of {} is", self.attribute, self.name)
    }

    /// The sentence that states the fact.
    pub fn statement(&self) -> String {
        format!("{} {}.", self.lead(), self.value)
    }

    /// The sentence that replaces an earlier value with this one.
    pub fn correction(&self) -> String {
        format!("{} now {}.", self.lead(), self.value)
    }

    /// The question that asks for the value.
    pub fn question(&self) -> String {
        format!("What is the {} of {}?", self.attribute, self.name)
    }
}

/// The same choices in a random order.
pub fn shuffled<T, const N: usize>(rng: &mut StdRng, mut choices: [T; N]) -> [T; N] {
    choices.shuffle(rng);
    choices
}

/// One of some choices.
pub fn pick<T: Copy>(rng: &mut StdRng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}

/// Exchanges that take at least this many tokens, whatever the chat template adds.
pub fn small_talk(tokenizer: &Tokenizer, tokens: usize) -> Result<Vec<Message>> {
    let (mut messages, mut length) = (Vec::new(), 0);
    for (question, answer) in SMALL_TALK.into_iter().cycle() {
        if length >= tokens {
            break;
        }
        length += (tokenizer.encode(question)?.len() + tokenizer.encode(answer)?.len()).max(1);
        messages.push(Message::new(Role::User, question));
        messages.push(Message::new(Role::Assistant, answer));
    }
    Ok(messages)
}
