//! Trying a client's schemas in a child process, before the server compiles them itself.
//!
//! The grammar compiler recurses on a schema, and inlines a `$ref` that has sibling keywords, so a
//! few kilobytes can overflow any stack or ask for any amount of memory. Either aborts a process.
//! No check of a schema's shape could follow every such path through the library, so a process that
//! may die goes first.

use std::io::{self, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output, Stdio};

use anyhow::{Result, ensure};
use ws_chat::Schemas;

/// The hidden subcommand that the child runs.
pub const COMMAND: &str = "schema-trial";
/// The child's heap and stack together.
const MAX_MIB: libc::rlim_t = 256;
const MAX_CPU_SECONDS: libc::rlim_t = 3;
/// Ends a child that is stuck without using the CPU.
const MAX_SECONDS: u32 = 60;

/// Runs a child on serialised [`Schemas`], and returns the bytes that their grammar takes. The
/// inner error says which limit they met. It blocks.
pub fn attempt(schemas: &[u8]) -> io::Result<Result<usize, String>> {
    // The link works even after an upgrade has replaced the file.
    let program =
        if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    let mut child = Command::new(program)
        .arg(COMMAND)
        // OpenBLAS would start a thread with a large buffer for each core.
        .env("OPENBLAS_NUM_THREADS", "1")
        // Running out of memory while a backtrace is captured deadlocks.
        .envs([("RUST_BACKTRACE", "0"), ("RUST_LIB_BACKTRACE", "0")])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    // If the child stops reading, its status says why.
    let _ = child.stdin.take().map(|mut input| input.write_all(schemas));
    let Output { status, stdout, .. } = child.wait_with_output()?;
    match status.signal() {
        _ if status.success() => {
            String::from_utf8_lossy(&stdout).parse().map(Ok).map_err(io::Error::other)
        }
        Some(libc::SIGXCPU) => {
            Ok(Err(format!("it takes over {MAX_CPU_SECONDS} seconds to compile")))
        }
        Some(libc::SIGABRT | libc::SIGSEGV) => Ok(Err(format!(
            "its `$ref`s nest too deeply, or it takes over {MAX_MIB} MiB to compile"
        ))),
        _ => Err(io::Error::other(format!("it ended with {status}"))),
    }
}

/// The child's side. An invalid schema is no failure here, since the server can report that itself.
pub fn run() -> Result<()> {
    for (resource, soft, hard) in [
        (libc::RLIMIT_CORE, 0, 0),
        (libc::RLIMIT_CPU, MAX_CPU_SECONDS, MAX_CPU_SECONDS + 1),
        (libc::RLIMIT_DATA, MAX_MIB << 20, MAX_MIB << 20),
    ] {
        // SAFETY: the pointer is to a live value.
        let status =
            unsafe { libc::setrlimit(resource, &libc::rlimit { rlim_cur: soft, rlim_max: hard }) };
        let error = io::Error::last_os_error();
        // EPERM means that the limit is lower already. macOS has no limit on data to set.
        ensure!(
            status == 0 || matches!(error.raw_os_error(), Some(libc::EPERM | libc::EINVAL)),
            error
        );
    }
    // SAFETY: it takes no pointer.
    unsafe { libc::alarm(MAX_SECONDS) };
    let mut input = Vec::new();
    io::stdin().read_to_end(&mut input)?;
    let (schemas, before) = (serde_json::from_slice::<Schemas>(&input)?, resident_bytes());
    let _grammar = schemas.trial();
    print!("{}", resident_bytes().saturating_sub(before));
    Ok(())
}

/// This process's heap and stacks; 0 on a system other than Linux.
fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
    field.and_then(|kib| kib.trim().parse::<usize>().ok()).unwrap_or(0) << 10
}
