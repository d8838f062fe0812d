//! Hugging Face folders.

use std::fs;

use serde_json::json;
use ws_core::CacheKind;
use ws_model::{Checkpoint, LoadOptions};

use crate::files::{Folder, assert_refused, open, row};

#[test]
fn phi3s_fused_projections_are_split_by_rows() {
    let weights = Folder::phi3().open().unwrap().weights;
    let (layer, expert) = (&weights.layers[0], &weights.layers[0].experts[0]);
    let inputs = layer.mixer.inputs();
    let parts = [inputs[0], inputs[1], inputs[2], &expert.gate, &expert.up];
    let first_rows = parts.map(|linear| row(&linear.weight, 0)[0] / 32.0);
    assert_eq!(first_rows, [0.0, 32.0, 48.0, 0.0, 8.0]);
}

#[test]
fn unquantised_experts_are_transposed_and_their_gate_and_up_rows_parted() {
    let weights = Folder::gpt_oss().open().unwrap().weights;
    let expert = &weights.layers[0].experts[1];
    // Output 3 and input 2, in tensors of [2, 32, 16] and [2, 8, 32].
    assert_eq!(row(&expert.gate.weight, 3)[2], 512.0 + 2.0 * 16.0 + 6.0);
    assert_eq!(row(&expert.up.weight, 3)[2], 512.0 + 2.0 * 16.0 + 7.0);
    assert_eq!(row(&expert.down.weight, 3)[2], 256.0 + 2.0 * 32.0 + 3.0);
    assert_eq!(expert.up.bias.as_ref().unwrap()[3], 16.0 + 7.0);
}

#[test]
fn phi3_slides_only_if_its_window_is_shorter_than_its_context() {
    for (window, kind) in [
        (json!(null), CacheKind::Full),
        (json!(63), CacheKind::Window),
        (json!(64), CacheKind::Full),
    ] {
        let mut folder = Folder::phi3();
        folder.config["sliding_window"] = window;
        assert_eq!(folder.open().unwrap().weights.spec.layers, [kind]);
    }
}

#[test]
fn both_names_of_the_rope_block_mean_the_same() {
    let (mut old, mut new) = (Folder::phi3(), Folder::phi3());
    old.config["rope_theta"] = json!(256);
    old.config["rope_scaling"] = json!({"type": "linear", "factor": 4});
    new.config["rope_parameters"] = json!({"rope_type": "linear", "factor": 4, "rope_theta": 256});
    for folder in [old, new] {
        assert_eq!(folder.open().unwrap().weights.spec.rope.frequencies[..2], [0.25, 0.125]);
    }
}

#[test]
fn a_bad_configuration_is_refused_with_its_cause() {
    for (key, value, cause) in [
        ("model_type", json!("bert"), "unsupported `model_type` \"bert\""),
        ("num_experts_per_tok", json!(3), "visit 3 experts, but there are only 2"),
        ("hidden_size", json!(u64::MAX), "`hidden_size` should be from 1 to"),
        ("vocab_size", json!(13), "expected shape [13, 32], found [12, 32]"),
        ("tie_word_embeddings", json!(false), "`lm_head.weight` is missing"),
        ("attention_bias", json!(true), "q_proj.bias` is missing"),
        ("layer_types", json!([]), "should have 1 entries"),
        ("rope_scaling", json!({"rope_type": "longrope"}), "longrope"),
        ("partial_rotary_factor", json!(0.75), "partial_rotary_factor"),
        ("quantization_config", json!({"quant_method": "gptq"}), "gptq"),
    ] {
        let mut folder = Folder::gpt_oss();
        folder.config[key] = value;
        assert_refused(folder.open(), cause);
    }
}

#[test]
fn a_damaged_or_absent_shard_is_named() {
    let (folder, options) = (Folder::phi3().write(), LoadOptions::default());
    let shard = folder.path().join("second.safetensors");
    let bytes = fs::read(&shard).unwrap();
    fs::write(&shard, &bytes[..bytes.len() - 1]).unwrap();
    assert_refused(open(folder.path(), &options), "second.safetensors: truncated");
    fs::remove_file(&shard).unwrap();
    assert_refused(open(folder.path(), &options), "second.safetensors");
}

#[test]
fn an_index_may_not_lead_out_of_its_folder() {
    let folder = Folder::phi3().write();
    let index = json!({"weight_map": {"model.norm.weight": "../first.safetensors"}});
    fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    assert_refused(open(folder.path(), &LoadOptions::default()), "in its own folder");
}

#[test]
fn a_path_that_does_not_exist_is_named() {
    let outcome = Checkpoint::open("./absent/model.gguf", &LoadOptions::default());
    assert_refused(outcome, "cannot find the model ./absent/model.gguf");
}
