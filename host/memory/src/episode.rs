//! Episodes, and the keys that name them in an export.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Error, time};

/// Names an episode across stores, so that importing it twice stores it once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Key(pub [u8; 16]);

impl Key {
    /// A digest of `parts`. Stores hold these, so the method must not change.
    pub fn new(parts: &[&str]) -> Self {
        let mut digest = Sha256::new_with_prefix([0; 8]);
        for part in parts {
            digest.update((part.len() as u64).to_le_bytes());
            digest.update(part.as_bytes());
        }
        let digest = digest.finalize();
        Self(std::array::from_fn(|at| digest[at]))
    }
}

impl From<Key> for String {
    fn from(key: Key) -> Self {
        format!("{:032x}", u128::from_be_bytes(key.0))
    }
}

impl TryFrom<String> for Key {
    type Error = Error;

    fn try_from(hex: String) -> Result<Self, Error> {
        match u128::from_str_radix(&hex, 16) {
            Ok(number) if hex.len() == 32 => Ok(Self(number.to_be_bytes())),
            _ => Err(Error::Invalid("expected a key of 32 hex digits".into())),
        }
    }
}

/// Who said something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// The person.
    User,
    /// The model.
    Assistant,
    /// The result of a call.
    Tool,
}

impl Role {
    /// OpenAI's name for the role.
    pub fn name(self) -> &'static str {
        match self {
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }

    /// None for any other name, such as `system`.
    pub fn named(name: &str) -> Option<Self> {
        [Self::User, Self::Assistant, Self::Tool].into_iter().find(|role| role.name() == name)
    }
}

/// Where an episode's text came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// It was proposed or imported.
    #[default]
    Episode,
    /// Its outcome holds the text of episodes that were folded away.
    Summary,
}

/// What a summary keeps of one folded episode.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Line {
    /// The id that the episode had, which orders it among others of the same second.
    pub id: i64,
    /// Seconds since 1970.
    pub time: i64,
    /// Who said it.
    pub role: Option<Role>,
    /// The speaker's name.
    pub name: Option<String>,
    /// Its [`Episode::statement`].
    pub text: String,
}

/// A passage of the log.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Episode {
    /// Increases with each episode stored, and is never reused. It is 0 before the episode is
    /// stored.
    pub id: i64,
    /// When it was said, in seconds since 1970.
    pub time: i64,
    /// An episode proper, or a summary.
    pub kind: Kind,
    /// Who said it; none for a controller's note or a summary.
    pub role: Option<Role>,
    /// The speaker's name.
    pub name: Option<String>,
    /// What was wanted, or the question that a brief answer answers.
    pub goal: String,
    /// What was done, or the call that a result answers.
    pub decision: String,
    /// What was said, or what came of it.
    pub outcome: String,
    /// Its labels.
    pub tags: Vec<String>,
    /// The importance that the policy gave it on admission.
    pub importance: f32,
    /// Times that it was recalled.
    pub recalls: u32,
    /// The episode that replaced it, which may be gone since. No search finds a superseded one.
    pub superseded_by: Option<i64>,
    /// Shared by the messages of one turn and their reply. It is the id of the first of them.
    #[serde(skip)]
    pub turn: Option<i64>,
    /// Shared in the same way by the turns of one conversation.
    #[serde(skip)]
    pub thread: Option<i64>,
    /// Whether it carries on the message of the episode before it.
    #[serde(skip)]
    pub continues: bool,
    /// Whether this server's model wrote it.
    #[serde(skip)]
    pub generated: bool,
    /// A summary's members, oldest first. A summary of format version 1 has none.
    #[serde(skip)]
    pub lines: Vec<Line>,
    /// The workspace's slots at the time. Only what a search returns has them loaded.
    #[serde(skip)]
    pub snapshot: Vec<f32>,
}

impl Episode {
    /// A passage that is text alone. Its role is also its tag.
    pub fn said_by(role: Role, text: &str) -> Self {
        let tags = vec![role.name().into()];
        Self { role: Some(role), outcome: text.into(), tags, ..Self::default() }
    }

    /// The goal, decision and outcome that are not blank, each on its line. Searches match this.
    pub fn text(&self) -> String {
        let parts = [&self.goal, &self.decision, &self.outcome].map(|part| part.trim());
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
    }

    /// What it says, as the model reads it.
    pub fn statement(&self) -> String {
        if self.role == Some(Role::Tool) && self.goal.is_empty() && !self.decision.is_empty() {
            format!("{} returned {}", self.decision, self.outcome)
        } else {
            self.text()
        }
    }

    /// The time since it was said.
    pub fn age_seconds(&self) -> u64 {
        u64::try_from(time::now().saturating_sub(self.time)).unwrap_or(0)
    }

    pub(crate) fn is_assistants(&self) -> bool {
        self.role == Some(Role::Assistant)
    }

    /// Whether both hold the same words from the same speaker.
    pub(crate) fn repeats(&self, other: &Self) -> bool {
        (self.role, &self.name, &self.goal, &self.decision, &self.outcome)
            == (other.role, &other.name, &other.goal, &other.decision, &other.outcome)
    }
}
