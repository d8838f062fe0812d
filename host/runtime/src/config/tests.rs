//! Settings, from a file's bytes to a [`Config`].

use serde_json::json;

use super::*;

const CLEAN: &str = "model:\n  name: tiny\n\n# The port.\nserver:\n  port: 9000\n";

fn load_as(name: &str, content: impl AsRef<[u8]>, sets: &[&str]) -> anyhow::Result<Config> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join(name);
    std::fs::write(&file, content).unwrap();
    let overrides = sets.iter().map(|set| set.parse().unwrap()).collect();
    Source { file: Some(file), overrides, ..Source::default() }.load()
}

fn load(text: &str) -> Config {
    load_as("ws.yaml", text, &[]).unwrap()
}

fn tree(config: &Config) -> Value {
    serde_json::to_value(config).unwrap()
}

#[track_caller]
fn assert_refused(outcome: anyhow::Result<Config>, parts: &[&str]) {
    let message = format!("{:#}", outcome.unwrap_err());
    for part in parts {
        assert!(message.contains(part), "expected `{part}` in: {message}");
    }
}

fn shipped(name: &str) -> Source {
    let file = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../configs").join(name);
    Source { file: Some(file), ..Source::default() }
}

#[test]
fn default_yaml_shows_every_key_with_its_built_in_value() {
    let source = shipped("default.yaml");
    let defaults = tree(&Config::default());
    assert_eq!(tree(&source.load().unwrap()), defaults);
    let written = document::Document::read(&source.path().unwrap()).unwrap().parse().unwrap();
    assert_eq!(keys::list(&written, ""), keys::list(&defaults, ""));
}

#[test]
fn the_other_shipped_configs_do_what_their_names_say() {
    assert_eq!(shipped("server.yaml").load().unwrap().server.host, "0.0.0.0");
    assert!(!shipped("hooks_off.yaml").load().unwrap().hooks.enabled);
    let strict = shipped("strict.yaml").load().unwrap().kv;
    assert_eq!((strict.overflow, strict.spill_bytes()), (Overflow::Error, 0));
    let gpt_oss = shipped("gpt-oss-20b.yaml").load().unwrap();
    assert_eq!(gpt_oss.model.checkpoint(), ("openai/gpt-oss-20b", None));
    assert_eq!(gpt_oss.kv.pool_mib, None);
}

#[test]
fn only_the_default_model_is_quantised_unasked() {
    assert_eq!(load("").model.checkpoint().1, Some(DType::Q8_0));
    assert_eq!(load("model: {source: a/b}").model.checkpoint(), ("a/b", None));
    assert_eq!(load("model: {quantize: q4_0}").model.checkpoint().1, Some(DType::Q4_0));
}

#[test]
fn a_bom_crlf_and_stray_tabs_change_nothing() {
    let untidy = CLEAN.replace("\n\n#", "\n\t\n\t#").replace("port: 9000", "port: 9000\t");
    for text in [format!("\u{feff}{CLEAN}"), CLEAN.replace('\n', "\r\n"), untidy] {
        assert_eq!(tree(&load(&text)), tree(&load(CLEAN)), "{text:?}");
    }
}

#[test]
fn quotes_and_capitals_change_nothing_where_the_meaning_is_plain() {
    let clean = "model: {context_length: 1024, device: 'cuda:1', name: 'ON', threads: 2}\n\
                 kv: {overflow: slide, spill: false}\nhooks: {layers: [1], max_write_ratio: 0.25}";
    let typed = "model: {context_length: '1024', device: 'CUDA:1', name: 'ON', threads: 2.0}\n\
                 kv: {overflow: SLIDE, spill: No}\nhooks: {layers: ['1'], max_write_ratio: ' 0.25'}";
    assert_eq!(tree(&load(typed)), tree(&load(clean)));
    let outcome = load_as("ws.yaml", "model: {context_length: '1,024'}", &[]);
    assert_refused(outcome, &["model.context_length", "1,024"]);
}

#[test]
fn json_indented_with_tabs_equals_the_yaml() {
    let json =
        "\u{feff}{\r\n\t\"model\": {\"name\": \"tiny\"},\r\n\t\"server\": {\"port\": 9000}\r\n}";
    for name in ["ws.json", "ws.conf"] {
        assert_eq!(tree(&load_as(name, json, &[]).unwrap()), tree(&load(CLEAN)));
    }
}

#[test]
fn an_empty_section_or_a_null_means_the_default() {
    assert_eq!(tree(&load("server:\nkv:\n  prefix_cache: null\n")), tree(&Config::default()));
}

#[test]
fn text_that_cannot_be_read_is_reported_with_its_line_and_cause() {
    assert_refused(load_as("ws.yaml", "server:\n\tport: 1\n", &[]), &["line 2", "tab"]);
    let pasted = "server:\n  port:\u{a0}1\n  host: a\n";
    assert_refused(load_as("ws.yaml", pasted, &[]), &["line 2", "no-break space"]);
    assert_refused(load_as("ws.yaml", "```yaml\nkv: {}\n```\n", &[]), &["line 1", "fence"]);
    assert_refused(load_as("ws.yaml", b"kv:\n# caf\xe9\n", &[]), &["line 2", "UTF-8"]);
    assert_refused(load_as("ws.yaml", b"\xff\xfek\0v\0", &[]), &["UTF-16"]);
    assert_refused(load_as("ws.json", "{\n\"kv\": {},\n}", &[]), &["line 3", "comma"]);
    assert_refused(load_as("ws.yaml", "kv: {}\nkv: {}\n", &[]), &["duplicate", "kv"]);
}

#[test]
fn an_unknown_key_is_named_with_its_line_and_the_nearest_known_one() {
    let outcome = load_as("ws.yaml", "kv: {}\nserver:\n  host: a\n  prot: 1\n", &[]);
    assert_refused(outcome, &["ws.yaml, line 4", "server.prot", "server.port"]);
    let outcome = load_as("ws.json", "{\n\"hooks\": {\n\"pool_mib\": 1}}", &[]);
    assert_refused(outcome, &["line 3", "hooks.pool_mib", "kv.pool_mib"]);
    let outcome = load_as("ws.yaml", "", &["guests.limits.step_feul=1"]);
    assert_refused(outcome, &["command line", "step_feul", "guests.limits.step_fuel"]);
}

#[test]
fn a_value_of_the_wrong_type_or_range_is_refused_by_its_key() {
    let cases = [
        ("server", "port", "70000"),
        ("server", "max_concurrency", "0"),
        ("server", "drain_timeout_s", "-1"),
        ("server", "cors_origins", "['https://a.example/']"),
        ("model", "device", "tpu"),
        ("model", "quantize", "q3"),
        ("model", "harmony_date", "2025-13-01"),
        ("hooks", "layers", "[1, x]"),
        ("hooks", "max_write_ratio", "-0.5"),
        ("hooks", "nvirt", "17"),
        ("hooks", "slot_dim", "7"),
        ("recall", "layers", "[128]"),
        ("kv", "overflow", "wrap"),
        ("memory", "threshold", "2"),
        ("model", "device_map", "[{device: cpu, layers: 2}]"),
    ];
    for (section, key, value) in cases {
        let outcome = load_as("ws.yaml", format!("{section}:\n  {key}: {value}\n"), &[]);
        assert_refused(outcome, &[&format!("line 2: {section}.{key}: ")]);
    }
    assert_refused(load_as("ws.yaml", "kv: {pool_mib: .nan}", &[]), &["finite"]);
    assert_refused(load_as("ws.yaml", "model: {precision: f32, device: cuda}", &[]), &["CPU"]);
}

#[test]
fn an_error_never_quotes_a_key() {
    for text in ["api_keys: hush", "api_keys: [hush hush]", "api_keys: [hush], admin_key: hush"] {
        let error = load_as("ws.yaml", format!("server: {{{text}}}"), &[]).unwrap_err();
        assert!(!format!("{error:#}").contains("hush"), "{error:#}");
    }
}

#[test]
fn a_profile_is_checked_like_a_requests_extra() {
    let outcome = load_as("ws.yaml", "profiles:\n  calm:\n    controler: steer\n", &[]);
    assert_refused(outcome, &["profiles.calm", "controler"]);
    assert_eq!(load("profiles: {raw: {hooks: false}}").profiles["raw"], json!({"hooks": false}));
}

#[test]
fn overrides_go_over_the_file_in_order() {
    let sets = ["server.port=1", "server.port=2", "guests.default_options.gate.threshold=1.5"];
    let config = load_as("ws.yaml", CLEAN, &sets).unwrap();
    assert_eq!((config.server.port, config.model.name.as_deref()), (2, Some("tiny")));
    assert_eq!(config.guests.default_options.gate["threshold"], json!(1.5));
}

#[test]
fn paths_in_a_file_start_from_its_folder_and_hub_ids_are_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("ws.yaml");
    std::fs::create_dir_all(folder.path().join("models/here")).unwrap();
    let load_model = |model: &str| {
        std::fs::write(&file, format!("model: {{source: {model}}}\nguests: {{dir: mine}}"))
            .unwrap();
        Source { file: Some(file.clone()), ..Source::default() }.load().unwrap()
    };
    for model in ["models/here", "absent.gguf"] {
        assert_eq!(load_model(model).model.source.as_deref(), folder.path().join(model).to_str());
    }
    let file_in_hub = "owner/name:F16/model.gguf";
    assert_eq!(load_model(file_in_hub).model.source.as_deref(), Some(file_in_hub));
    let config = load_model("owner/name");
    assert_eq!(config.model.source.as_deref(), Some("owner/name"));
    assert_eq!(config.guests.folder(), folder.path().join("mine"));
}

#[test]
fn a_tilde_is_the_home_folder_in_a_file_and_in_an_override() {
    let home = dirs::home_dir().unwrap();
    let config = load_as("ws.yaml", "guests:\n  dir: ~/g\n", &["model.source=~/m"]).unwrap();
    assert_eq!(config.guests.folder(), home.join("g"));
    assert_eq!(config.model.source.as_deref(), home.join("m").to_str());
}

#[test]
fn the_data_folder_holds_the_guests_unless_they_are_placed_elsewhere() {
    let mut source = Source { data: Some("/data".into()), ..Source::default() };
    assert_eq!(source.load().unwrap().guests.folder(), PathBuf::from("/data/guests"));
    source.overrides.push(Override::new("guests.dir", "/mine"));
    assert_eq!(source.load().unwrap().guests.folder(), PathBuf::from("/mine"));
}

#[test]
fn keys_from_the_environment_join_the_configured_ones() {
    let overrides = vec!["server={api_keys: [a], admin_key: old}".parse().unwrap()];
    let (api_key, admin_key) = (Some("b".to_owned()), Some("new".to_owned()));
    let config = Source { overrides, api_key, admin_key, ..Source::default() }.load().unwrap();
    assert_eq!(config.server.api_keys, ["a", "b"].map(|key| ApiKey::Alone(key.into())));
    assert_eq!(config.server.admin_key.as_deref(), Some("new"));
}

#[test]
fn an_update_takes_the_live_keys_and_defers_the_others() {
    let wanted = load("model: {name: other}\nserver: {port: 1, max_n: 2}\nprofiles: {raw: {}}");
    let update = load(CLEAN).update(&wanted).unwrap();
    assert_eq!(update.applied, ["server.max_n", "profiles"]);
    assert_eq!(update.deferred, ["model.name", "server.port"]);
    assert_eq!((update.config.server.port, update.config.server.max_n), (9000, 2));
    assert!(update.config.profiles.contains_key("raw"));
}

#[test]
fn a_hooks_switch_changes_while_running_and_its_sizes_do_not() {
    let running = Source { data: Some("/data".into()), ..Source::default() }.load().unwrap();
    let wanted = "hooks: {nvirt: 2, slots: 3}\nretention: {virt_kv_ttl_steps: 9}";
    let update = running.update(&load(wanted)).unwrap();
    assert_eq!(update.deferred, ["hooks.slots"]);
    let hooks = update.config.hook_config();
    assert_eq!((hooks.nvirt, hooks.ttl_steps), (2, 9));
    assert_eq!(update.config.data_folder(), PathBuf::from("/data"));
}

#[test]
fn a_device_map_and_recall_layers_reach_the_engine_as_written() {
    let map = "[{device: 'cuda:1', layers: 3}, {device: 'cuda:0', layers: 2}]";
    let config = load(&format!("model: {{device_map: {map}}}\nrecall: {{layers: [3, 0, 3]}}"));
    assert_eq!(config.model.shards(), [(1, 3), (0, 2)]);
    assert_eq!(config.hook_config().recall_layers, 0b1001);
}

#[test]
fn a_reload_refuses_a_file_that_has_been_emptied() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let source = Source { file: Some(file.path().into()), ..Source::default() };
    assert!(source.load().is_ok());
    assert_refused(source.reload(&Config::default()), &["is empty"]);
}
