//! The Responses API's stored responses, which the store keeps as text and never reads.

use super::Store;
use crate::Error;
use crate::database::{Lock, responses};

/// A response, with all that a later request needs to carry on from it.
pub struct StoredResponse {
    /// The response as its client got it.
    pub body: String,
    /// The conversation up to its end.
    pub items: String,
    /// When it is gone, in seconds since 1970.
    pub expires: i64,
}

impl Store {
    /// Stores a response durably, and deletes those that have expired.
    pub fn put_response(
        &self,
        owner: &str,
        id: &str,
        response: &StoredResponse,
    ) -> Result<(), Error> {
        self.database.write(Lock::Nobody, |transaction| {
            responses::delete_expired(transaction)?;
            responses::insert(transaction, owner, id, response)
        })
    }

    /// None if the owner has no such response, or it has expired.
    pub fn response(&self, owner: &str, id: &str) -> Result<Option<StoredResponse>, Error> {
        responses::get(&**self.database.connect()?, owner, id)
    }

    /// Deletes one response of an owner's, or with no id all of them. Returns how many. Only the
    /// second rewrites the files, which takes as long as they are large.
    pub fn delete_responses(&self, owner: &str, id: Option<&str>) -> Result<usize, Error> {
        let count = self.database.delete(Lock::Nobody, |transaction| {
            responses::delete_expired(transaction)?;
            let count = responses::delete(transaction, owner, id)?;
            if count > 0 && id.is_none() {
                transaction.schedule_erasure()?;
            }
            Ok(count)
        })?;
        if id.is_some() { self.database.empty_log() } else { self.erase() }.map(|()| count)
    }
}
