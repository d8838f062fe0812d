//! The HEAD and GET requests to the hub.

use std::io::Read;
use std::time::Duration;

use serde_json::Value;
use ureq::{Agent, AgentBuilder, ErrorKind, Proxy, Response};
use ws_core::files::hf_folder::is_plain_name;

use super::is_hash;
use super::settings::Settings;

const MAX_REDIRECTS: usize = 8;
const MAX_LISTING_BYTES: u64 = 8 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum RequestError {
    #[error("status {0}; check the id, and set HF_TOKEN for a gated model")]
    Denied(u16),
    #[error("status {0}")]
    Status(u16),
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Transport(String),
    #[error("{0}")]
    Invalid(String),
}

impl RequestError {
    /// Whether a retry may succeed.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Status(408 | 429 | 500..) | Self::Unreachable(_) | Self::Transport(_))
    }
}

impl From<ureq::Error> for RequestError {
    fn from(error: ureq::Error) -> Self {
        match error {
            ureq::Error::Status(status @ (401 | 403), _) => Self::Denied(status),
            ureq::Error::Status(status, _) => Self::Status(status),
            ureq::Error::Transport(cause) => {
                let mut text = cause.to_string();
                // A whole address may hold a mirror's password or a download's signature.
                if let Some(url) = cause.url() {
                    text = text.replace(url.as_str(), &url.origin().ascii_serialization());
                }
                match cause.kind() {
                    ErrorKind::Dns | ErrorKind::ConnectionFailed | ErrorKind::ProxyConnect => {
                        Self::Unreachable(text)
                    }
                    _ => Self::Transport(text),
                }
            }
        }
    }
}

/// A file's metadata. The commit and the ETag are safe to use in a path.
pub(super) struct Metadata {
    pub commit: String,
    /// For a large file, its SHA-256.
    pub etag: String,
    pub size: u64,
}

/// A file's bytes from `start` on.
pub(super) struct Body {
    pub start: u64,
    pub bytes: Box<dyn Read + Send + Sync>,
}

/// Asks about one repository's files.
pub(super) struct Client<'a> {
    settings: &'a Settings,
    id: &'a str,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, id: &'a str) -> Self {
        Self { settings, id }
    }

    /// An agent serves one request, because ureq clears the timeouts of a pooled connection.
    fn agent(&self, proxy: Option<&str>) -> Result<Agent, RequestError> {
        let builder = AgentBuilder::new()
            .redirects(0)
            .https_only(self.settings.endpoint.starts_with("https:"))
            .try_proxy_from_env(false)
            .timeout_connect(CONNECT_TIMEOUT)
            .timeout_read(self.settings.timeout)
            .user_agent(concat!("ws-host/", env!("CARGO_PKG_VERSION")));
        let Some(proxy) = proxy else { return Ok(builder.build()) };
        // ureq's SOCKS5 lets the proxy look names up, which is what `socks5h` asks for.
        let proxy = Proxy::new(proxy.replacen("socks5h://", "socks5://", 1)).map_err(|_| {
            let expected = "http://, socks4:// or socks5://, then [USER:PASSWORD@]HOST[:PORT]";
            RequestError::Invalid(format!(
                "the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY should be {expected}"
            ))
        })?;
        Ok(builder.proxy(proxy).build())
    }

    /// A revision's commit and the names of its files. None if there is no such revision.
    pub fn list(&self, revision: &str) -> Result<Option<(String, Vec<String>)>, RequestError> {
        let path = format!("api/models/{}/revision/{}", self.id, escape(revision));
        let reply = match self.send("GET", &path, 0) {
            Err(RequestError::Status(404)) => return Ok(None),
            reply => reply?,
        };
        let mut json = Vec::new();
        let read = reply.into_reader().take(MAX_LISTING_BYTES).read_to_end(&mut json);
        read.map_err(|cause| RequestError::Transport(cause.to_string()))?;
        let listing: Value = serde_json::from_slice(&json).unwrap_or_default();
        match (listing["sha"].as_str(), listing["siblings"].as_array()) {
            (Some(commit), Some(files)) if is_hash(commit, 40) => {
                let names = files.iter().filter_map(|file| file["rfilename"].as_str());
                Ok(Some((commit.to_owned(), names.map(str::to_owned).collect())))
            }
            _ => Err(RequestError::Invalid(format!(
                "expected a commit and file names, in at most {MAX_LISTING_BYTES} bytes of JSON"
            ))),
        }
    }

    fn file_path(&self, revision: &str, name: &str) -> String {
        format!("{}/resolve/{}/{name}", self.id, escape(revision))
    }

    /// None if the revision has no such file.
    pub fn head(&self, revision: &str, name: &str) -> Result<Option<Metadata>, RequestError> {
        let reply = match self.send("HEAD", &self.file_path(revision, name), 0) {
            Err(RequestError::Status(404)) => return Ok(None),
            reply => reply?,
        };
        let commit = reply.header("X-Repo-Commit");
        let etag = reply.header("X-Linked-Etag").or(reply.header("ETag"));
        let size = reply.header("X-Linked-Size").or(reply.header("Content-Length"));
        let bare = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        match (commit, bare, size.and_then(|size| size.parse::<u64>().ok())) {
            (Some(commit), Some(etag), Some(size))
                if is_hash(commit, 40) && is_plain_name(etag) =>
            {
                Ok(Some(Metadata { commit: commit.to_owned(), etag: etag.to_owned(), size }))
            }
            _ => Err(RequestError::Invalid(format!(
                "expected a commit, an ETag and a size in the reply to HEAD, \
                 found {commit:?}, {etag:?} and {size:?}"
            ))),
        }
    }

    /// Asks for the bytes from `start` on. A server may send them all instead.
    pub fn get(&self, revision: &str, name: &str, start: u64) -> Result<Body, RequestError> {
        let reply = self.send("GET", &self.file_path(revision, name), start)?;
        let range = reply.header("Content-Range").unwrap_or_default();
        let start = match reply.status() {
            200 => 0,
            206 if range.starts_with(&format!("bytes {start}-")) => start,
            status => {
                return Err(RequestError::Invalid(format!(
                    "expected the bytes from {start} on, found status {status} and range {range:?}"
                )));
            }
        };
        Ok(Body { start, bytes: reply.into_reader() })
    }

    /// Follows redirects itself, so that the token goes to the endpoint's scheme, host and port and
    /// nowhere else.
    fn send(&self, method: &str, path: &str, start: u64) -> Result<Response, RequestError> {
        let Settings { endpoint, token, .. } = self.settings;
        // ureq would quote a malformed header in its error.
        if token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(RequestError::Invalid(
                "the token has a character that cannot be sent".to_owned(),
            ));
        }
        let first = format!("{endpoint}/{path}");
        let mut url = self.agent(None)?.request(method, &first).request_url()?.as_url().clone();
        let home = url.origin();
        for _ in 0..=MAX_REDIRECTS {
            let (host, port) = (url.host_str().unwrap_or_default(), url.port_or_known_default());
            let agent = self.agent(self.settings.proxy(url.scheme(), host, port))?;
            // Sizes and ranges must count the file's own bytes.
            let mut request = agent.request_url(method, &url).set("Accept-Encoding", "identity");
            if start > 0 {
                request = request.set("Range", &format!("bytes={start}-"));
            }
            if let Some(token) = token.as_ref().filter(|_| url.origin() == home) {
                request = request.set("Authorization", &format!("Bearer {token}"));
            }
            let reply = request.call()?;
            // A large file's metadata is on the redirect to its storage, so HEAD stops there.
            let described = method == "HEAD" && reply.has("X-Linked-Size");
            if described || !(300..400).contains(&reply.status()) {
                return Ok(reply);
            }
            let next = reply.header("Location").and_then(|location| url.join(location).ok());
            url =
                next.ok_or_else(|| RequestError::Invalid("a redirect leads nowhere".to_owned()))?;
        }
        Err(RequestError::Invalid(format!("there are over {MAX_REDIRECTS} redirects")))
    }
}

/// A revision such as `refs/pr/1` is one step of a URL.
fn escape(revision: &str) -> String {
    revision.replace('/', "%2F")
}
