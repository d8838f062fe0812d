//! A tiny HTTP server on a loopback port, for tests.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub method: String,
    pub path: String,
    /// By their names in lower case.
    pub headers: HashMap<String, String>,
}

impl Request {
    fn read(stream: &TcpStream) -> Option<Self> {
        let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
        let first = lines.next()?;
        let mut words = first.split(' ').map(str::to_owned);
        let headers = lines.map_while(|line| {
            line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        });
        Some(Self { method: words.next()?, path: words.next()?, headers: headers.collect() })
    }

    /// Where its range starts.
    pub fn start(&self) -> Option<usize> {
        self.headers.get("range")?.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok()
    }
}

/// A reply's bytes. Headers are given as whole lines.
pub(super) fn reply(status: u16, headers: &[String], body: &[u8]) -> Vec<u8> {
    let mut lines = vec![format!("HTTP/1.1 {status} Mock"), "Connection: close".to_owned()];
    lines.extend_from_slice(headers);
    [lines.join("\r\n").as_bytes(), b"\r\n\r\n".as_slice(), body].concat()
}

/// Answers one request at a time until it is dropped.
pub(super) struct Mock {
    address: SocketAddr,
    requests: Arc<Mutex<Vec<Request>>>,
    stopping: Arc<AtomicBool>,
    server: Option<JoinHandle<()>>,
}

impl Mock {
    pub fn new(mut answer: impl FnMut(&Request) -> Vec<u8> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let requests = Arc::new(Mutex::new(Vec::new()));
        let stopping = Arc::new(AtomicBool::new(false));
        let (log, stop) = (Arc::clone(&requests), Arc::clone(&stopping));
        let server = thread::spawn(move || {
            for stream in listener.incoming().take_while(|_| !stop.load(Ordering::Acquire)) {
                let mut stream = stream.unwrap();
                let Some(request) = Request::read(&stream) else { continue };
                log.lock().unwrap().push(request.clone());
                // A client may hang up on a reply that it dislikes.
                let _ = stream.write_all(&answer(&request));
            }
        });
        Self { address, requests, stopping, server: Some(server) }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::Release);
        // A connection wakes the server.
        if let (Ok(_), Some(server)) = (TcpStream::connect(self.address), self.server.take()) {
            let _ = server.join();
        }
    }
}
