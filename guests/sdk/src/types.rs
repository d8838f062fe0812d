//! The data that passes between a host and its guests.

/// An index into the model's vocabulary.
pub type Token = u32;

/// All that is pushed to a guest each step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tick {
    /// Counts generated tokens from 0.
    pub step: u32,
    /// The token being handled. The client has not seen it yet.
    pub token: Token,
    /// The token's log-probability in nats, before bias, mask and temperature.
    pub logprob: f32,
    /// The entropy of that same distribution, in nats.
    pub entropy: f32,
}

/// A gate's answer; each part runs from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Strength {
    /// For virtual KV.
    pub kv: f32,
    /// For the residual delta.
    pub residual: f32,
}

impl Strength {
    /// Lets everything through.
    pub const OPEN: Self = Self { kv: 1.0, residual: 1.0 };
    /// Lets nothing through.
    pub const SHUT: Self = Self { kv: 0.0, residual: 0.0 };
}

/// A message of the conversation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    /// `system`, `developer`, `user`, `assistant` or `tool`.
    pub role: String,
    /// The visible text.
    pub text: String,
    /// The assistant's reasoning.
    pub reasoning: Option<String>,
    /// The name and JSON arguments of each call made; for a tool's result, the call it answers.
    pub calls: Vec<(String, String)>,
}

/// Something that happened, as a memory policy sees it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Episode {
    /// What was wanted.
    pub goal: String,
    /// What was done.
    pub decision: String,
    /// What came of it.
    pub outcome: String,
    /// Free labels.
    pub tags: Vec<String>,
    /// `user`, `assistant` or `tool`; none for a controller's note or a summary.
    pub role: Option<String>,
    /// The speaker's name, if the message had one.
    pub name: Option<String>,
    /// When it was said, in seconds since 1970.
    pub time: i64,
    /// Whether it carries on a long message, which the episode before it began.
    pub continues: bool,
    /// Time since it was said.
    pub age_seconds: u64,
    /// How often it has been recalled.
    pub recalls: u32,
    /// What it was admitted with.
    pub importance: f32,
}

/// A stored episode that a search found.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hit {
    /// What was found.
    pub episode: Episode,
    /// What was searched for.
    pub cue: String,
    /// How near the two are in meaning.
    pub similarity: f32,
    /// The share of the cue's terms that the episode holds, with rare terms counting for more.
    pub overlap: f32,
    /// The host's judgement, from all of its signals: 1 for the best hit, and under 0.3 for one
    /// that is not worth reading beside it. It is 0 in `admit`.
    pub relevance: f32,
}

/// How to store a proposed episode.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Admission {
    /// Kept with the episode.
    pub importance: f32,
    /// Indices of the nearest episodes that are no longer to be recalled.
    pub supersedes: Vec<u32>,
}
