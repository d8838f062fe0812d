//! Why a request could not be prepared.

/// A fault in a request, or a request that this model cannot serve.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// The field at fault, as a path in a chat completion request, such as
    /// `tools[1].function.parameters`.
    pub field: String,
    /// What is wrong with it.
    pub message: String,
}

impl Error {
    pub(crate) fn new(field: impl Into<String>, message: impl ToString) -> Self {
        Self { field: field.into(), message: message.to_string() }
    }
}
