//! HTTP/1 connections, and their drain.

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpStream;
use tokio::sync::watch;
use ws_runtime::config::ServerConfig;

/// The open connections. Each holds a receiver of `closing` until it ends.
pub struct Connections {
    router: Router,
    closing: watch::Sender<()>,
}

impl Connections {
    /// Connections that this router will answer.
    pub fn new(router: Router) -> Self {
        Self { router, closing: watch::Sender::new(()) }
    }

    /// Serves a connection in a task of its own. `header_timeout` also ends an idle one.
    pub fn serve(&self, stream: TcpStream, limits: &ServerConfig) {
        // A token is a small write, and must not wait for the last one's acknowledgement.
        if let Err(error) = stream.set_nodelay(true) {
            tracing::debug!(%error, "cannot set TCP_NODELAY");
        }
        // The kernel then ends a connection whose client has stopped reading, which ends its
        // request.
        #[cfg(target_os = "linux")]
        if let Err(error) =
            socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(limits.send_timeout))
        {
            tracing::debug!(%error, "cannot set TCP_USER_TIMEOUT");
        }
        let service = TowerToHyperService::new(self.router.clone());
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(limits.header_timeout)
            .serve_connection(TokioIo::new(stream), service);
        let mut closing = self.closing.subscribe();
        tokio::spawn(async move {
            let mut connection = std::pin::pin!(connection);
            let outcome = tokio::select! {
                outcome = connection.as_mut() => outcome,
                _ = closing.changed() => {
                    connection.as_mut().graceful_shutdown();
                    connection.await
                }
            };
            if let Err(error) = outcome {
                tracing::debug!(%error, "a connection ended early");
            }
        });
    }

    /// Closes idle connections, and waits for the others to finish their responses.
    pub async fn drain(self) {
        self.closing.send_replace(());
        self.closing.closed().await;
    }
}
