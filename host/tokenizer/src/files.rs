//! The files that give a Hugging Face folder a tokenizer that was read from GGUF.

use serde_json::{Value, json};
use tokenizers::{DecoderWrapper, PostProcessorWrapper};
use ws_core::Token;
use ws_core::files::hf_folder::{CHAT_TEMPLATE, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG};

use super::Tokenizer;
use super::pipeline::{Pipeline, SPACE};

impl Tokenizer {
    /// Each file's name and text. [`Tokenizer::from_folder`] reads them as this tokenizer.
    pub fn to_files(&self) -> tokenizers::Result<Vec<(&'static str, String)>> {
        let pipeline = self.pipeline.as_ref().ok_or("there is no vocabulary to write")?;
        let mut inner = pipeline.inner.clone();
        let decoder: DecoderWrapper = serde_json::from_value(decoder(pipeline))?;
        inner.with_decoder(Some(decoder));
        if let Some(bos) = self.bos().filter(|_| self.adds_bos()) {
            let name = inner.id_to_token(bos).ok_or("the BOS is not in the vocabulary")?;
            let processor: PostProcessorWrapper =
                serde_json::from_value(bos_processor(&name, bos))?;
            inner.with_post_processor(Some(processor));
        }

        // Naming an ordinary token here would make it special, and so change how text is split.
        let name =
            |token: Option<Token>| inner.id_to_token(token.filter(|&id| self.is_special(id))?);
        let settings = json!({
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": name(self.bos()),
            "eos_token": name(self.eos()),
            "add_bos_token": self.adds_bos(),
            "clean_up_tokenization_spaces": false,
        });
        let others = self.stop_tokens().iter().copied().filter(|&stop| Some(stop) != self.eos());
        let stops: Vec<Token> = self.eos().into_iter().chain(others).collect();
        let stops = (!stops.is_empty()).then_some(stops);
        let generation = json!({"bos_token_id": self.bos(), "eos_token_id": stops});

        let mut files = vec![
            (TOKENIZER, inner.to_string(false)?),
            (TOKENIZER_CONFIG, format!("{settings:#}\n")),
            (GENERATION_CONFIG, format!("{generation:#}\n")),
        ];
        files.extend(self.chat_template().map(|template| (CHAT_TEMPLATE, template.to_owned())));
        Ok(files)
    }
}

/// The steps from tokens back to text, which only other programs use.
fn decoder(pipeline: &Pipeline) -> Value {
    if pipeline.byte_level {
        return json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    }
    let mut steps = vec![
        json!({"type": "Replace", "pattern": {"String": SPACE}, "content": " "}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    if pipeline.adds_leading_space {
        steps.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    json!({"type": "Sequence", "decoders": steps})
}

/// The post-processor that puts a token before each text.
fn bos_processor(name: &str, token: Token) -> Value {
    let bos = json!({"SpecialToken": {"id": name, "type_id": 0}});
    let text = |id: &str| json!({"Sequence": {"id": id, "type_id": 0}});
    json!({
        "type": "TemplateProcessing",
        "single": [bos, text("A")],
        "pair": [bos, text("A"), bos, text("B")],
        "special_tokens": {name: {"id": name, "ids": [token], "tokens": [name]}},
    })
}
