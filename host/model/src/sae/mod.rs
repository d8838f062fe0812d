//! Reads the sparse autoencoders that SAELens, sparsify and dictionary_learning save.

mod weights;

use std::path::Path;

use ws_core::files::Fields;
use ws_core::{Encoder, Error, InputScaling, Point, Result, Sae, Site};

use self::weights::{Layout, Weights};

/// Reads an SAE's folder, whichever of the libraries wrote it.
pub fn read(folder: &Path) -> Result<Sae> {
    type Reader = fn(&Path, &Fields, &mut Weights) -> Result<Sae>;
    let formats: [(&str, &str, Reader); 3] = [
        ("sae_weights.safetensors", "cfg.json", sae_lens),
        ("sae.safetensors", "cfg.json", sparsify),
        ("ae.pt", "config.json", dictionary_learning),
    ];
    let Some((weights, config, reader)) = formats.iter().find(|it| folder.join(it.0).is_file())
    else {
        let cause =
            "expected an SAE's folder, with sae_weights.safetensors, sae.safetensors or ae.pt";
        return Err(Error::invalid(folder.display(), cause));
    };
    let config = Fields::from_json(&folder.join(config))?;
    reader(folder, &config, &mut Weights::open(&folder.join(weights))?)
}

/// The parts that every format has, under its own names. All features may be active above 0.
fn plain(
    weights: &mut Weights,
    (encoder, bias): ((&str, Layout), &str),
    decoder: (&str, Layout),
    centre: Option<&str>,
) -> Result<Sae> {
    let (encoder, [features, hidden]) = weights.matrix(encoder, None)?;
    Ok(Sae {
        point: None,
        scaling: InputScaling::None,
        centre: centre.map_or(Ok(vec![0.0; hidden]), |name| weights.vector(name, hidden))?,
        encoder: Encoder { weights: encoder, bias: weights.vector(bias, features)? }.into(),
        floors: vec![0.0; features],
        top_k: features,
        decoder: weights.matrix(decoder, Some([features, hidden]))?.0,
    })
}

fn set_thresholds(sae: &mut Sae, weights: &mut Weights) -> Result<()> {
    sae.floors = weights.vector("threshold", sae.floors.len())?;
    sae.floors.iter_mut().for_each(|floor| *floor = floor.max(0.0));
    Ok(())
}

const W_ENC: ((&str, Layout), &str) = (("W_enc", Layout::FeatureColumns), "b_enc");
const W_DEC: (&str, Layout) = ("W_dec", Layout::FeatureRows);
const LINEAR_ENCODER: ((&str, Layout), &str) =
    (("encoder.weight", Layout::FeatureRows), "encoder.bias");

fn sae_lens(_: &Path, config: &Fields, weights: &mut Weights) -> Result<Sae> {
    // Before version 6, the hook was named at the top level, and top-k was an activation function.
    let keys = ["activation_fn_str", "activation_fn"];
    let key = keys[usize::from(config.value(keys[0]).is_none())];
    let architecture = match config.get::<&str>(key)? {
        Some("topk") => "topk",
        None | Some("relu") => config.get("architecture")?.unwrap_or("standard"),
        Some(_) => return Err(config.unsupported(key, "relu or topk")),
    };
    if !["standard", "jumprelu", "topk"].contains(&architecture) {
        return Err(config.unsupported("architecture", "standard, jumprelu or topk"));
    }
    if config.get("finetuning_scaling_factor")? == Some(true) {
        return Err(config.unsupported("finetuning_scaling_factor", "false"));
    }
    let centre = config.get("apply_b_dec_to_input")?.unwrap_or(true).then_some("b_dec");
    let mut sae = plain(weights, W_ENC, W_DEC, centre)?;
    sae.scaling = match config.value("normalize_activations").and_then(|value| value.as_str()) {
        None | Some("none" | "expected_average_only_in") => InputScaling::None,
        Some("constant_norm_rescale") => InputScaling::ConstantNorm,
        Some("layer_norm") => InputScaling::LayerNorm,
        Some(_) => {
            return Err(config.unsupported(
                "normalize_activations",
                "none, constant_norm_rescale or layer_norm",
            ));
        }
    };
    if architecture == "jumprelu" {
        set_thresholds(&mut sae, weights)?;
    } else if architecture == "topk" {
        let older = config.object("activation_fn_kwargs")?.filter(|_| config.value("k").is_none());
        sae.top_k = older.as_ref().unwrap_or(config).require("k")?;
        if config.get("rescale_acts_by_decoder_norm")? == Some(true) {
            fold_decoder_norms(&mut sae);
        }
    }
    let metadata = config.object("metadata")?;
    let named = metadata.as_ref().filter(|it| it.value("hook_name").is_some()).unwrap_or(config);
    let hook = named.get::<&str>("hook_name")?.unwrap_or_default();
    sae.point = transformer_lens_hook(hook).or_else(|| module_output(hook));
    Ok(sae)
}

/// Makes each decoder row a unit vector, and scales its feature to match.
fn fold_decoder_norms(sae: &mut Sae) {
    let hidden = sae.hidden_size();
    let Some(Encoder { weights, bias }) = std::sync::Arc::get_mut(&mut sae.encoder) else { return };
    let rows = weights.chunks_mut(hidden).zip(bias).zip(sae.decoder.chunks_mut(hidden));
    for ((encoder, bias), decoder) in rows {
        let norm = decoder.iter().map(|value| value * value).sum::<f32>().sqrt();
        encoder.iter_mut().chain([bias]).for_each(|value| *value *= norm);
        decoder.iter_mut().for_each(|value| *value /= norm.max(f32::MIN_POSITIVE));
    }
}

/// `blocks.3.hook_resid_post`.
fn transformer_lens_hook(name: &str) -> Option<Point> {
    let (layer, site) = name.strip_prefix("blocks.")?.split_once(".hook_")?;
    let layer: usize = layer.parse().ok()?;
    match site {
        "resid_pre" => Some(Point { layer: layer.checked_sub(1)?, site: Site::ResidPost }),
        _ => Some(Point { layer, site: Site::ALL.into_iter().find(|it| it.name() == site)? }),
    }
}

/// The output of a transformers module: `layers.3`, or `model.layers.3.mlp`.
fn module_output(name: &str) -> Option<Point> {
    let rest = name.trim_start_matches("model.").strip_prefix("layers.")?;
    let (layer, site) = match rest.split_once('.') {
        None => (rest, Site::ResidPost),
        Some((layer, "mlp")) => (layer, Site::MlpOut),
        Some((layer, "self_attn")) => (layer, Site::AttnOut),
        Some(_) => return None,
    };
    Some(Point { layer: layer.parse().ok()?, site })
}

fn sparsify(folder: &Path, config: &Fields, weights: &mut Weights) -> Result<Sae> {
    if config.get("transcode")? == Some(true) {
        return Err(
            config.unsupported("transcode", "false, since a transcoder reads a module's input")
        );
    }
    if config.get::<&str>("activation")?.is_some_and(|name| name != "topk") {
        return Err(config.unsupported("activation", "topk"));
    }
    let point = folder.file_name().and_then(|name| module_output(name.to_str()?));
    Ok(Sae {
        point,
        top_k: config.require("k")?,
        ..plain(weights, LINEAR_ENCODER, W_DEC, Some("b_dec"))?
    })
}

fn dictionary_learning(_: &Path, config: &Fields, weights: &mut Weights) -> Result<Sae> {
    let trainer = config.object("trainer")?;
    let trainer = trainer.as_ref().unwrap_or(config);
    let (class, decoder) =
        (trainer.require::<&str>("dict_class")?, ("decoder.weight", Layout::FeatureColumns));
    let mut sae = match class {
        "AutoEncoder" => plain(weights, LINEAR_ENCODER, decoder, Some("bias"))?,
        "AutoEncoderTopK" | "BatchTopKSAE" => {
            plain(weights, LINEAR_ENCODER, decoder, Some("b_dec"))?
        }
        "MatryoshkaBatchTopKSAE" => plain(weights, W_ENC, W_DEC, Some("b_dec"))?,
        "JumpReluAutoEncoder" => plain(weights, W_ENC, W_DEC, None)?,
        _ => {
            let expected = "AutoEncoder, AutoEncoderTopK, BatchTopKSAE, MatryoshkaBatchTopKSAE or JumpReluAutoEncoder";
            return Err(trainer.unsupported("dict_class", expected));
        }
    };
    match class {
        // The library does so as it loads one.
        "AutoEncoder" => fold_decoder_norms(&mut sae),
        "AutoEncoderTopK" => sae.top_k = trainer.require("k")?,
        _ => set_thresholds(&mut sae, weights)?,
    }
    // The submodule's name is free text. If it names no known site, or the SAE read that module's
    // input, the point is left to the user.
    let module = trainer.get::<&str>("submodule_name")?.unwrap_or("resid_post");
    let site = Site::ALL.into_iter().find(|site| module.contains(site.name()));
    let io = config.object("buffer")?.map(|it| it.get::<&str>("io").map(|io| io == Some("in")));
    let site = site.filter(|_| !matches!(io, Some(Ok(true))));
    sae.point = trainer.get("layer")?.zip(site).map(|(layer, site)| Point { layer, site });
    Ok(sae)
}
