//! What the operator hears of a required guest, and what the client does not.

use std::sync::Arc;

use tracing::Span;
use ws_core::lock;

use crate::Error;
use crate::stats::SharedStats;

/// Reports one required guest's interventions.
pub(crate) struct Guard {
    pub name: String,
    pub stats: Arc<SharedStats>,
    /// The request's span, so that a line of the log names the request.
    pub span: Span,
}

impl Guard {
    pub fn intervene(&self, action: &'static str, reason: &str) {
        *lock(&self.stats.interventions).entry((self.name.clone(), action)).or_default() += 1;
        let reason = Some(reason).filter(|reason| !reason.is_empty());
        tracing::info!(
            parent: &self.span, guest = self.name, action, reason, "a required guest intervened"
        );
    }

    /// The guest's own reason may hold a score.
    pub fn halt_reason(&self) -> String {
        format!("the required guest `{}` ended the turn", self.name)
    }

    /// The cause may quote the guest's options.
    pub fn failure(&self, cause: &str) -> Error {
        self.intervene("fail", cause);
        let cause = "it is required, and the server's log has the cause".into();
        Error::Guest { name: self.name.clone(), cause }
    }
}
