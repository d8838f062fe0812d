//! A bounded pool of connections, each checked before it is lent.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use ws_core::lock;

use super::connection::Session;
use super::{Address, schema};
use crate::Error;
use crate::database::{Connection, Pooled};

const MAX_WAIT: Duration = Duration::from_secs(60);

#[derive(Default)]
struct State {
    idle: Vec<Session>,
    lent: usize,
}

pub(super) struct Pool {
    address: Address,
    size: usize,
    state: Mutex<State>,
    returned: Condvar,
}

impl Pool {
    pub fn new(address: Address, size: usize) -> Self {
        Self { address, size, state: Mutex::default(), returned: Condvar::new() }
    }

    pub fn lease(&self) -> Result<Lease<'_>, Error> {
        let is_full = |state: &mut State| state.lent >= self.size;
        let waited = self.returned.wait_timeout_while(lock(&self.state), MAX_WAIT, is_full);
        let (mut state, wait) = waited.unwrap_or_else(PoisonError::into_inner);
        if wait.timed_out() {
            return Err(Error::Unavailable(
                "all of memory.connections stayed busy for a minute".into(),
            ));
        }
        state.lent += 1;
        let idle = state.idle.pop();
        drop(state);
        let mut lease = Lease { pool: self, session: idle.filter(Session::is_alive) };
        if lease.session.is_none() {
            let client = self.address.connect()?;
            schema::prepare(&client)?;
            lease.session = Some(Session::new(client));
        }
        Ok(lease)
    }
}

pub(super) struct Lease<'a> {
    pool: &'a Pool,
    session: Option<Session>,
}

impl Lease<'_> {
    pub fn session(&self) -> &Session {
        self.session.as_ref().expect("a lease that was given out has a session")
    }
}

impl Pooled for Lease<'_> {
    fn connection(&self) -> &(dyn Connection + 'static) {
        self.session()
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        // Closing a connection undoes any transaction that it was left in.
        let sound = self.session.take().filter(|session| !session.in_transaction.get());
        let mut state = lock(&self.pool.state);
        state.idle.extend(sound);
        state.lent -= 1;
        self.pool.returned.notify_one();
    }
}
