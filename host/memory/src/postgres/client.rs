//! A connection that blocks, but never for longer than its caller allows.

use std::cell::Cell;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{Config, Socket};

use super::failure;
use crate::Error;

/// How long a server may be silent, where it has no work to do, before it counts as gone.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);
/// The same for a statement, which may wait a minute for a lock.
const STATEMENT_PATIENCE: Duration = Duration::from_secs(90);

/// Drives one connection, during its calls.
struct Driver(Option<Runtime>);

impl Driver {
    /// The outer error is the server's silence.
    fn run<T>(&self, patience: Duration, call: impl Future<Output = T>) -> Result<T, Error> {
        let runtime = self.0.as_ref().expect("a driver has its runtime until it is dropped");
        let outcome = runtime.block_on(async { tokio::time::timeout(patience, call).await });
        outcome.map_err(|_| Error::Unavailable(format!("it did not answer within {patience:?}")))
    }
}

impl Drop for Driver {
    /// This does not block, so an async thread may do it.
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

pub(super) struct Client {
    inner: tokio_postgres::Client,
    driver: Driver,
    /// Whether a call was given up, whose answer may still come.
    is_behind: Cell<bool>,
}

impl Client {
    pub fn connect<T>(config: &Config, tls: T) -> Result<Self, Error>
    where
        T: MakeTlsConnect<Socket, Stream: Send + 'static>,
    {
        let driver = Driver(Some(Builder::new_current_thread().enable_all().build()?));
        let each_host = config.get_connect_timeout().copied().unwrap_or(PATIENCE);
        let connecting = async {
            let (inner, connection) = config.connect(tls).await?;
            tokio::spawn(connection);
            Ok(inner)
        };
        let patience = each_host.saturating_mul(config.get_hosts().len() as u32);
        let inner = driver.run(patience, connecting)?.map_err(failure)?;
        Ok(Self { inner, driver, is_behind: Cell::new(false) })
    }

    /// Makes one call.
    pub fn call<T>(
        &self,
        call: impl AsyncFnOnce(&tokio_postgres::Client) -> Result<T, tokio_postgres::Error>,
    ) -> Result<T, Error> {
        if self.is_behind.get() {
            return Err(Error::Unavailable("it has stopped answering".into()));
        }
        let answer = self.driver.run(STATEMENT_PATIENCE, call(&self.inner));
        answer.inspect_err(|_| self.is_behind.set(true))?.map_err(failure)
    }

    /// Runs statements that have no parameters.
    pub fn run(&self, sql: &str) -> Result<(), Error> {
        self.call(async |client| client.batch_execute(sql).await)
    }

    /// Whether the server still answers.
    pub fn is_alive(&self) -> bool {
        !self.is_behind.get()
            && matches!(self.driver.run(PATIENCE, self.inner.batch_execute("")), Ok(Ok(())))
    }
}
