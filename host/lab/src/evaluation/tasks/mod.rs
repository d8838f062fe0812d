//! The tasks of `eval`, made from templates and a seed, and the conditions that they run under.

pub mod facts;
pub mod item;

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};
use ws_chat::{Conversation, Message, Role};

use self::facts::{Fact, pick};
use self::item::{Function, Item, Step, with_system_prompt};

const LOOK_UP: Function = Function {
    name: "look_up",
    description: "Looks up a record of a member of staff.",
    parameter: "name",
    kind: "string",
};
const FIND_ORDER: Function = Function {
    name: "find_order",
    description: "Finds a customer's order number.",
    parameter: "customer",
    kind: "string",
};
const FIND_PARCEL: Function = Function {
    name: "find_parcel",
    description: "Finds the city where an order's parcel is.",
    parameter: "order_number",
    kind: "integer",
};
const FIND_COURIER: Function = Function {
    name: "find_courier",
    description: "Finds a courier in a city.",
    parameter: "city",
    kind: "string",
};
const SHOP: &str =
    "You are a shop assistant. Use the functions find_order, find_parcel and find_courier.";
const CITIES: [&str; 8] =
    ["Lisbon", "Oslo", "Madrid", "Vienna", "Dublin", "Prague", "Athens", "Berlin"];
/// The calls that the agent is shown first. Small models make none without examples.
const EXAMPLE_CALLS: usize = 3;

/// A kind of problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Task {
    /// A question about a tool's result that has left the window
    PastWindow,
    /// A question about what was stated in an earlier request
    AcrossRequests,
    /// The same, where a later request changed the fact
    ChangingFacts,
    /// Three dependent calls; the second needs a result that has left the window
    AgentLoop,
}

/// What the model is given beside the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Condition {
    /// Nothing
    NoMemory,
    /// Everything, in the prompt
    FullContext,
    /// What the retriever finds, in the prompt
    TextRetrieval,
    /// What the retriever finds, as virtual KV
    LatentRecall,
    /// Someone else's fact, as virtual KV
    WrongEpisode,
    /// What the retriever finds, as virtual KV at hooks.layers only
    HookedLayers,
}

fn value_name(value: impl clap::ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

impl Condition {
    /// As flags and files spell it.
    pub fn name(self) -> String {
        value_name(self)
    }

    /// Whether it uses the retriever.
    pub fn retrieves(self) -> bool {
        matches!(self, Self::TextRetrieval | Self::LatentRecall | Self::HookedLayers)
    }
}

impl Task {
    /// As flags and files spell it.
    pub fn name(self) -> String {
        value_name(self)
    }

    /// Whether the needed fact is evicted from its request, rather than left in an earlier one.
    pub fn slides(self) -> bool {
        matches!(self, Self::PastWindow | Self::AgentLoop)
    }

    /// Makes an item with at least 4 distractors. `small_talk` must be as long as the window.
    pub fn item(self, rng: &mut StdRng, distractors: usize, small_talk: &[Message]) -> Item {
        let mut others = Fact::random(rng, distractors + 3);
        let [needed, spare, second_spare]: [Fact; 3] = std::array::from_fn(|_| others.remove(0));
        if self == Self::AgentLoop {
            return agent_loop(rng, needed, &others, small_talk);
        }
        // One distractor shares the needed fact's person, and another its attribute.
        others[0] = needed.sibling(rng, others[0].value);
        others[1].attribute = needed.attribute;
        let wrong = others[1];
        others.shuffle(rng);

        if self == Self::PastWindow {
            // The window's first tokens are never evicted, so the needed result is not among them.
            others.insert(rng.random_range(2..=distractors), needed);
            let mut before = vec![Message::new(Role::User, "Look up the records of the staff.")];
            before.extend(others.iter().flat_map(|fact| LOOK_UP.called_on(fact)));
            before.push(Message::new(Role::Assistant, "I found the records."));
            before.extend_from_slice(small_talk);
            return Item::question(&needed, before, &wrong);
        }
        let mut earlier: Vec<String> = others.iter().map(Fact::statement).collect();
        let index = rng.random_range(0..=distractors);
        if self == Self::AcrossRequests {
            earlier.insert(index, needed.statement());
        } else {
            earlier.insert(index, Fact { value: spare.value, ..needed }.statement());
            earlier.insert(rng.random_range(index + 1..=earlier.len()), needed.correction());
            // A last, unrelated correction keeps recency alone from finding the answer.
            earlier.push(Fact { value: second_spare.value, ..wrong }.correction());
        }
        Item { earlier, ..Item::question(&needed, Vec::new(), &wrong) }
    }
}

fn agent_loop(rng: &mut StdRng, needed: Fact, others: &[Fact], small_talk: &[Message]) -> Item {
    let order = |fact: &Fact| Fact { attribute: "order number", ..*fact };
    let asking = |fact: &Fact| format!("Find the order of the customer {}.", fact.name);
    let found = || Message::new(Role::Assistant, "I found the order.");
    let (name, city) = (needed.name, pick(rng, &CITIES));
    let (examples, later) = others.split_at(EXAMPLE_CALLS);

    let mut shown = Vec::new();
    for fact in examples {
        shown.push(Message::new(Role::User, asking(fact)));
        shown.extend(FIND_ORDER.called_on(&order(fact)));
        shown.push(found());
    }
    let mut between = vec![found(), Message::new(Role::User, "Find the other customers' orders.")];
    between.extend(later.iter().flat_map(|fact| FIND_ORDER.called_on(&order(fact))));
    between.push(Message::new(Role::Assistant, "I found the orders."));
    between.extend_from_slice(small_talk);

    let steps = vec![
        Step {
            before: shown,
            ask: asking(&needed),
            expected: name.into(),
            needs_memory: false,
            call: Some((FIND_ORDER, order(&needed).statement())),
        },
        Step {
            before: between,
            ask: format!("Find the parcel for the order number of {name}."),
            expected: needed.value.to_string(),
            needs_memory: true,
            call: Some((FIND_PARCEL, format!("The parcel of {name} is in the city of {city}."))),
        },
        Step {
            before: Vec::new(),
            ask: format!("Find a courier in the city where the parcel of {name} is."),
            expected: city.into(),
            needs_memory: false,
            call: Some((FIND_COURIER, "A courier is on the way.".into())),
        },
    ];
    let tools = [FIND_ORDER, FIND_PARCEL, FIND_COURIER].iter().map(Function::tool).collect();
    let opening = Conversation { tools, ..with_system_prompt(SHOP) };
    Item { earlier: Vec::new(), opening, steps, wrong: order(&later[0]).statement() }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use ws_chat::{Reply, ToolCall};

    use super::*;

    fn item(task: Task, seed: u64) -> Item {
        task.item(&mut StdRng::seed_from_u64(seed), 10, &[])
    }

    #[test]
    fn the_answer_is_stated_once_and_not_by_the_question_or_the_wrong_episode() {
        for task in [Task::PastWindow, Task::AcrossRequests, Task::ChangingFacts] {
            for seed in 0..100 {
                let Item { earlier, steps, wrong, .. } = item(task, seed);
                let Step { before, ask, expected, .. } = &steps[0];
                let said = earlier.iter().chain(before.iter().map(|message| &message.content));
                assert_eq!(said.filter(|text| text.contains(expected.as_str())).count(), 1);
                assert!(!ask.contains(expected.as_str()) && !wrong.contains(expected.as_str()));
            }
        }
    }

    #[test]
    fn an_answer_is_judged_by_its_first_number() {
        let step = item(Task::AcrossRequests, 0).steps.remove(0);
        let judge = |content: String| step.is_right(&Reply { content, ..Reply::default() });
        let value = &step.expected;
        assert!(judge(format!("It is {value}, not 12.")));
        assert!(!judge(format!("It is 12, or {value}.")) && !judge(format!("It is {value}0.")));
    }

    #[test]
    fn only_the_right_call_returns_what_the_next_one_needs() {
        let Item { steps, .. } = item(Task::AgentLoop, 0);
        let reveals_the_city = |argument: &str| {
            let arguments = format!(r#"{{"order_number": {argument}}}"#);
            let calls = vec![ToolCall { arguments, ..ToolCall::default() }];
            let added = steps[1].follow_up(&Reply { calls, ..Reply::default() });
            added[1].content.contains(steps[2].expected.as_str())
        };
        assert!(reveals_the_city(&steps[1].expected));
        assert!(!reveals_the_city("7") && !reveals_the_city("["));
    }
}
