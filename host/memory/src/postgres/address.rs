//! From `memory.url` to a connection.

use std::net::IpAddr;

use rustls::{ClientConfig, RootCertStore};
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::{Config, NoTls};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::client::{Client, PATIENCE};
use crate::Error;

pub(crate) struct Address(Config);

impl Address {
    /// No error quotes the URL, which may hold a password.
    pub fn parse(url: &str) -> Result<Self, Error> {
        let refuse = |found: &str| {
            let expected = "expected postgresql://USER:PASSWORD@HOST:PORT/DATABASE";
            Error::Invalid(format!("memory.url: {expected}, found {found}"))
        };
        if !["postgresql://", "postgres://"].iter().any(|scheme| url.starts_with(scheme)) {
            return Err(refuse("another scheme"));
        }
        if ["sslrootcert=", "sslmode=verify-ca"].iter().any(|option| url.contains(option)) {
            return Err(refuse(
                "sslrootcert or verify-ca; name the CA in SSL_CERT_FILE, and use sslmode=require",
            ));
        }
        // Here `require` already verifies the certificate and the name.
        let url = url.replace("sslmode=verify-full", "sslmode=require");
        let mut config: Config = url.parse().map_err(|_| {
            refuse("a bad port, an unknown option, or a character that must be percent-encoded")
        })?;
        if config.get_hosts().is_empty() {
            return Err(refuse("no host"));
        }
        let is_local = |host: &Host| match host {
            Host::Tcp(name) => {
                name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
            }
            Host::Unix(_) => true,
        };
        if config.get_ssl_mode() == SslMode::Prefer {
            let is_local = config.get_hosts().iter().all(is_local);
            config.ssl_mode(if is_local { SslMode::Disable } else { SslMode::Require });
        }
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(PATIENCE);
        }
        config
            .tcp_user_timeout(3 * PATIENCE)
            .keepalives_idle(PATIENCE)
            .keepalives_interval(PATIENCE);
        config.application_name("ws-host");
        Ok(Self(config))
    }

    pub(super) fn connect(&self) -> Result<Client, Error> {
        if self.0.get_ssl_mode() == SslMode::Disable {
            return Client::connect(&self.0, NoTls).map_err(unreachable);
        }
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs()?);
        #[expect(deprecated, reason = "the hub's client uses ring, and one provider is enough")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions();
        let tls =
            tls.map_err(std::io::Error::other)?.with_root_certificates(roots).with_no_client_auth();
        Client::connect(&self.0, MakeRustlsConnect::new(tls)).map_err(unreachable)
    }
}

/// A connection that is refused for any reason may be accepted later.
fn unreachable(error: Error) -> Error {
    let is_tls = error.to_string().contains("TLS");
    let hint = "; name its CA in SSL_CERT_FILE, or add ?sslmode=disable to memory.url";
    match error {
        Error::Unavailable(cause) | Error::Postgres(cause) => {
            Error::Unavailable(cause + if is_tls { hint } else { "" })
        }
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_local_server_is_reached_without_tls_unless_the_url_says_so() {
        for (rest, mode) in [
            ("127.0.0.1/db", SslMode::Disable),
            ("%2Frun%2Fpostgresql/db", SslMode::Disable),
            ("localhost/db?sslmode=verify-full", SslMode::Require),
            ("db.example/db", SslMode::Require),
            ("db.example/db?sslmode=disable", SslMode::Disable),
        ] {
            let address = Address::parse(&format!("postgresql://me:secret@{rest}")).unwrap();
            assert_eq!(address.0.get_ssl_mode(), mode, "{rest}");
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_its_password() {
        for url in ["mysql://me:secret@host/db", "postgres://me:secret@host:port/db"] {
            let message = Address::parse(url).err().unwrap().to_string();
            assert!(message.starts_with("memory.url") && !message.contains("secret"), "{message}");
        }
    }
}
