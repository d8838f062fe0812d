use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use sha2::{Digest, Sha256};
use tempfile::{TempDir, tempdir};

use super::mock::{Mock, Request, reply};
use super::settings::Settings;
use super::{fetch_files, files_folder, is_hub_id, model_path};

const ID: &str = "owner/model";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const NAME: &str = "weights.bin";
const BYTES: &[u8] = b"thirty-two bytes of some weights";

fn hash(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// Answers as a mirror does that names the commit and the ETag only for `HEAD`.
fn serve(request: &Request, bytes: &[u8]) -> Vec<u8> {
    let (size, start) = (bytes.len(), request.start().unwrap_or(0));
    let length = format!("Content-Length: {}", size - start);
    if request.method == "HEAD" {
        let etag = format!("ETag: W/\"{}\"", hash(bytes));
        reply(200, &[length, etag, format!("X-Repo-Commit: {COMMIT}")], b"")
    } else if start == 0 {
        reply(200, &[length], bytes)
    } else {
        let range = format!("Content-Range: bytes {start}-{}/{size}", size - 1);
        reply(206, &[length, range], &bytes[start..])
    }
}

fn mirror(files: &'static [(&'static str, &'static str)]) -> Mock {
    Mock::new(move |request| {
        match files.iter().find(|(name, _)| request.path.ends_with(&format!("/{name}"))) {
            Some((_, text)) => serve(request, text.as_bytes()),
            None => reply(404, &[], b""),
        }
    })
}

/// A mirror of [`BYTES`] that answers each `GET` in a way of its own.
fn mirror_with(mut get: impl FnMut(&Request) -> Vec<u8> + Send + 'static) -> Mock {
    Mock::new(
        move |request| if request.method == "GET" { get(request) } else { serve(request, BYTES) },
    )
}

fn settings(hub: &Mock) -> (Settings, TempDir) {
    let cache = tempdir().unwrap();
    let settings = Settings {
        cache: cache.path().to_owned(),
        endpoint: hub.url(),
        token: Some("made-up".to_owned()),
        offline: false,
        timeout: Duration::from_secs(60),
        backoff: Duration::from_millis(1),
        http_proxy: None,
        https_proxy: None,
        no_proxy: String::new(),
    };
    (settings, cache)
}

fn llama_only(config: &ws_core::files::Fields) -> ws_core::Result<()> {
    match config.require("model_type")? {
        "llama" => Ok(()),
        _ => Err(config.unsupported("model_type", "llama")),
    }
}

fn repository(settings: &Settings) -> PathBuf {
    settings.cache.join("models--owner--model")
}

fn fetched(settings: &Settings) -> Vec<u8> {
    fs::read(files_folder(settings, ID, &[NAME]).unwrap().join(NAME)).unwrap()
}

fn refusal(settings: &Settings) -> String {
    files_folder(settings, ID, &[NAME]).unwrap_err().to_string()
}

/// Where each `GET` asked to start.
fn starts(hub: &Mock) -> Vec<Option<usize>> {
    hub.requests().iter().filter(|request| request.method == "GET").map(Request::start).collect()
}

#[test]
fn only_an_owner_and_a_name_make_a_hub_id() {
    assert!(is_hub_id("HuggingFaceTB/SmolLM2-360M-Instruct"));
    for path in ["model", "./model", "../model", "/model", "a/b/c", "models/tiny.gguf", "a/", "~/a"]
    {
        assert!(!is_hub_id(path), "{path}");
    }
}

#[test]
fn a_hub_id_may_have_a_quantisation_and_a_revision() {
    for id in ["a/b:Q4_K_M", "a/b@v1.0", "a/b:UD-Q4_K_XL@refs/pr/1", "a/b:F16/b.gguf"] {
        assert!(is_hub_id(id), "{id}");
    }
    for id in ["a/b:", "a/b@", "a/b@../up", "a/b:x/y", "a/b@v1:Q8_0", "a/b:../b.gguf"] {
        assert!(!is_hub_id(id), "{id}");
    }
}

#[test]
fn no_proxy_names_hosts_domains_and_ports() {
    let (mut settings, _cache) = settings(&mirror(&[]));
    settings.no_proxy = "Hub.test, .inner.test,other.test:8080,::1,".to_owned();
    for host in ["hub.test", "cdn.hub.test", "inner.test", "[::1]"] {
        assert!(settings.skips_proxy(host, Some(443)), "{host}");
    }
    for host in ["github.test", "other.test", "test"] {
        assert!(!settings.skips_proxy(host, Some(443)), "{host}");
    }
    assert!(settings.skips_proxy("other.test", Some(8080)));
}

#[test]
fn an_error_names_the_hub_but_not_its_password() {
    let hub = Mock::new(|_| b"no HTTP\r\n\r\n".to_vec());
    let (mut settings, _cache) = settings(&hub);
    settings.endpoint = hub.url().replace("//", "//ann:open-sesame@");
    let message = refusal(&settings);
    assert!(message.contains(&hub.url()) && !message.contains("sesame"), "{message}");
}

#[test]
fn files_of_one_commit_land_in_the_shared_layout_and_are_then_found_without_the_network() {
    let hub = mirror(&[("a.json", "first"), ("part/b.json", "second")]);
    let (settings, _cache) = settings(&hub);
    let (names, repository) = (["a.json", "part/b.json"], repository(&settings));
    let folder = files_folder(&settings, ID, &names).unwrap();
    assert_eq!(folder, repository.join("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(repository.join("refs/main")).unwrap(), COMMIT);
    for (name, text) in names.into_iter().zip(["first", "second"]) {
        let blob = repository.join("blobs").join(hash(text.as_bytes()));
        assert_eq!(fs::read_to_string(folder.join(name)).unwrap(), text);
        assert_eq!(fs::read_to_string(blob).unwrap(), text);
    }

    let requests = hub.requests();
    assert_eq!(requests[0].path, "/owner/model/resolve/main/a.json");
    assert!(requests[1..].iter().all(|request| request.path.contains(COMMIT)));
    assert_eq!(files_folder(&settings, ID, &names).unwrap(), folder);
    assert_eq!(hub.requests().len(), requests.len());
}

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_endpoint() {
    let store = Mock::new(|request| serve(request, BYTES));
    let location = format!("Location: {}/signed", store.url());
    let hub = Mock::new(move |request| {
        if request.path.starts_with("/owner/") {
            return reply(307, &[format!("Location: /renamed{}", request.path)], b"");
        }
        let headers = [
            location.clone(),
            "Content-Length: 0".to_owned(),
            "ETag: \"of-the-redirect\"".to_owned(),
            format!("X-Repo-Commit: {COMMIT}"),
            format!("X-Linked-Etag: \"{}\"", hash(BYTES)),
            format!("X-Linked-Size: {}", BYTES.len()),
        ];
        reply(302, &headers, b"")
    });
    let (settings, _cache) = settings(&hub);
    assert_eq!(fetched(&settings), BYTES);
    assert!(repository(&settings).join("blobs").join(hash(BYTES)).exists());
    for request in hub.requests() {
        assert_eq!(request.headers["authorization"], "Bearer made-up");
    }
    let stored = store.requests();
    assert_eq!(stored.len(), 1);
    assert!(!stored[0].headers.contains_key("authorization"));
}

#[test]
fn a_transfer_that_keeps_breaking_goes_on_from_where_it_was() {
    let hub = mirror_with(|request| {
        let mut whole = serve(request, BYTES);
        let wanted = BYTES.len() - request.start().unwrap_or(0);
        whole.truncate(whole.len() - wanted.saturating_sub(12));
        whole
    });
    let (settings, _cache) = settings(&hub);
    assert_eq!(fetched(&settings), BYTES);
    assert_eq!(starts(&hub), [None, Some(12), Some(24)]);
}

#[test]
fn an_earlier_runs_part_is_completed_whether_or_not_the_server_knows_ranges() {
    for hub in
        [mirror_with(|request| serve(request, BYTES)), mirror_with(|_| reply(200, &[], BYTES))]
    {
        let (settings, _cache) = settings(&hub);
        let blobs = repository(&settings).join("blobs");
        fs::create_dir_all(&blobs).unwrap();
        fs::write(blobs.join(format!("{}.incomplete", hash(BYTES))), &BYTES[..10]).unwrap();
        assert_eq!(fetched(&settings), BYTES);
        assert_eq!(starts(&hub), [Some(10)]);
    }
}

#[test]
fn wrong_bytes_are_refused_and_do_not_spoil_the_next_try() {
    for (wrong, cause) in [(vec![0; 32], "SHA-256"), (vec![0; 40], "expected 32 bytes")] {
        let mut wrong = Some(wrong);
        let hub =
            mirror_with(move |request| serve(request, wrong.take().as_deref().unwrap_or(BYTES)));
        let (settings, _cache) = settings(&hub);
        let message = refusal(&settings);
        assert!(message.contains(cause), "{message}");
        assert!(!repository(&settings).join("refs/main").exists());
        assert_eq!(fetched(&settings), BYTES);
    }
}

#[test]
fn a_failing_server_is_asked_a_few_times_and_no_more() {
    let hub = mirror_with(|_| reply(503, &[], b""));
    let (settings, _cache) = settings(&hub);
    assert!(refusal(&settings).contains("status 503"));
    assert_eq!(starts(&hub).len(), 6);
}

#[test]
fn a_hub_that_fails_five_times_in_a_row_is_waited_for() {
    let mut count = 0;
    let hub = Mock::new(move |request| {
        count += 1;
        if count % 6 == 0 { serve(request, BYTES) } else { reply(429, &[], b"") }
    });
    let (settings, _cache) = settings(&hub);
    assert_eq!(fetched(&settings), BYTES);
}

#[test]
fn downloads_at_the_same_time_fetch_a_file_once() {
    let hub = mirror_with(|request| serve(request, BYTES));
    let (settings, _cache) = settings(&hub);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(fetched(&settings), BYTES));
        }
    });
    assert_eq!(starts(&hub), [None]);
}

#[test]
fn a_reply_that_cannot_be_used_gets_an_error_that_names_the_cause() {
    let described = |commit: &str, etag: &str| {
        let headers = [
            format!("X-Repo-Commit: {commit}"),
            format!("ETag: {etag}"),
            "Content-Length: 1".to_owned(),
        ];
        reply(200, &headers, b"")
    };
    let cases = [
        (reply(404, &[], b""), "the hub has no weights.bin"),
        (reply(401, &[], b""), "HF_TOKEN"),
        (reply(200, &[], b""), "expected a commit"),
        (described("../up", "abc"), "../up"),
        (described(COMMIT, "../up"), "../up"),
        (reply(302, &["Location: /again".to_owned()], b""), "redirects"),
    ];
    for (answer, cause) in cases {
        let hub = Mock::new(move |_| answer.clone());
        let (settings, cache) = settings(&hub);
        let message = refusal(&settings);
        assert!(message.contains(cause), "{message}");
        assert_eq!(fs::read_dir(cache.path()).unwrap().count(), 0);
    }
}

#[test]
fn nothing_is_asked_for_a_bad_name_with_a_bad_token_or_when_offline() {
    let hub = mirror(&[]);
    let (mut settings, _cache) = settings(&hub);
    assert!(files_folder(&settings, ID, &["../up"]).unwrap_err().to_string().contains("../up"));
    settings.token = Some("made\nup".to_owned());
    let message = refusal(&settings);
    assert!(message.contains("the token") && !message.contains("made"), "{message}");
    settings.offline = true;
    assert!(refusal(&settings).contains("HF_HUB_OFFLINE"));
    assert!(hub.requests().is_empty());
}

#[test]
fn a_local_folder_is_returned_as_it_is() {
    let folder = tempdir().unwrap();
    let path = folder.path().to_str().unwrap();
    assert_eq!(fetch_files(path, &[NAME]).unwrap(), Path::new(path));
    let message = fetch_files(&format!("{path}/absent"), &[NAME]).unwrap_err().to_string();
    assert!(message.contains("expected a folder or a hub id"), "{message}");
}

#[test]
fn a_model_comes_with_its_shards_and_nothing_else() {
    let hub = mirror(&[
        ("config.json", r#"{"model_type": "llama"}"#),
        ("tokenizer.json", "tokens"),
        ("tokenizer_config.json", "{}"),
        ("model.safetensors.index.json", r#"{"weight_map": {"a": "one.safetensors"}}"#),
        ("one.safetensors", "shard"),
        ("pytorch_model.bin", "pickle"),
    ]);
    let (settings, _cache) = settings(&hub);
    let folder = model_path(&settings, ID, &llama_only).unwrap();
    assert_eq!(fs::read_to_string(folder.join("one.safetensors")).unwrap(), "shard");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 5);

    let asked = hub.requests().len();
    assert_eq!(model_path(&settings, ID, &llama_only).unwrap(), folder);
    assert_eq!(hub.requests().len(), asked);
}

#[test]
fn a_model_that_cannot_be_run_is_refused_before_its_weights_are_fetched() {
    let hub = mirror(&[("config.json", r#"{"model_type": "mamba"}"#), ("model.safetensors", "x")]);
    let (settings, _cache) = settings(&hub);
    assert!(model_path(&settings, ID, &llama_only).unwrap_err().to_string().contains("mamba"));
    let is_harmless =
        |request: &Request| request.method == "HEAD" || request.path.ends_with("config.json");
    assert!(hub.requests().iter().all(is_harmless));
}
