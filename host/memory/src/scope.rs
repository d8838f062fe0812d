//! The owner and namespace that a call applies to.

use crate::Error;

const MAX_NAME: usize = 128;

/// One owner's namespace. No call sees the episodes of another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scope {
    owner: String,
    namespace: String,
}

impl Scope {
    /// Checks the namespace's name. The owner may be any text.
    pub fn new(owner: &str, namespace: &str) -> Result<Self, Error> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.:@".contains(c);
        let found = match namespace.chars().find(|&c| !is_allowed(c)) {
            Some(stray) => format!("the character {stray:?}"),
            None if !(1..=MAX_NAME).contains(&namespace.len()) => {
                format!("{} characters", namespace.len())
            }
            // A URL's path cannot name `.` or `..`.
            None if namespace.starts_with('.') => "a leading `.`".into(),
            None => return Ok(Self { owner: owner.into(), namespace: namespace.into() }),
        };
        Err(Error::Invalid(format!(
            "expected a namespace of 1 to {MAX_NAME} ASCII letters, digits and `-_.:@`, \
             found {found}"
        )))
    }

    /// One that was checked when it was stored.
    pub(crate) fn stored(owner: String, namespace: String) -> Self {
        Self { owner, namespace }
    }

    /// Whose namespace it is.
    pub fn owner(&self) -> &str {
        &self.owner
    }

    /// The namespace's name.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }
}
