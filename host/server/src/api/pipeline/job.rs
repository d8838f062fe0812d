//! A generation request, whichever route it came by.

use std::collections::BTreeMap;

use serde_json::{Number, Value, json};
use ws_chat::{Conversation, Grammar};
use ws_core::{Site, Token};
use ws_engine::{Pooling, SamplingParams};
use ws_model::SamplingDefaults;
use ws_runtime::config::extra::Extra;

use crate::api::conversation;
use crate::api::error::ApiError;
use crate::api::fields::{Fields, at_most, decode};

/// The most alternatives reported with a token.
pub const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 1024;
const MAX_STOP_TOKENS: usize = 256;
const MAX_SALT_BYTES: usize = 1024;
const MAX_LOGIT_BIASES: usize = 4096;

/// What the model reads.
pub enum Input {
    /// Messages, for the model's chat format.
    Chat(Box<Conversation>),
    /// Raw prompts, each with its own choices.
    Prompts(Vec<Prompt>),
    /// Some of each.
    Mixed(Vec<Input>),
}

impl Input {
    pub fn count_prompts(&self) -> usize {
        match self {
            Self::Chat(_) => 1,
            Self::Prompts(prompts) => prompts.len(),
            Self::Mixed(inputs) => inputs.iter().map(Self::count_prompts).sum(),
        }
    }
}

/// A raw prompt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Prompt {
    /// Text, in which special-token markup is recognised.
    Text(String),
    Tokens(Vec<Token>),
}

/// What to generate.
pub struct Job {
    /// What the model reads.
    pub input: Input,
    /// The model's name, perhaps with a profile.
    pub model: Option<String>,
    pub stream: bool,
    /// Choices for each prompt.
    pub n: usize,
    /// None runs until the model stops, or for as long as one context holds.
    pub max_tokens: Option<usize>,
    /// How tokens are picked.
    pub sampling: SamplingFields,
    /// None is random.
    pub seed: Option<u64>,
    /// What the client expects the reply to be.
    pub prediction: String,
    /// Strings that end the reply.
    pub stops: Vec<String>,
    /// Tokens that end it.
    pub stop_tokens: Vec<Token>,
    /// What the replies to raw prompts must follow.
    pub grammar: Option<Grammar>,
    /// What the reply says was left out of the request.
    pub warnings: Vec<Value>,
    /// Whether to carry on past end-of-turn tokens.
    pub ignore_eos: bool,
    /// Alternatives to report with each token.
    pub top_logprobs: usize,
    /// Whether the prompt's logprobs are wanted.
    pub score_prompt: bool,
    /// The layers, site and positions of the prompts' activations, if those are wanted.
    pub capture: Option<(Vec<usize>, Site, Pooling)>,
    /// Keeps its cached prefixes apart from those of its owner's other requests.
    pub cache_salt: String,
    /// The request's own `extra`.
    pub extra: Extra,
}

impl Job {
    /// Reads the fields that all routes share. The others start as one choice with no limit.
    pub fn read(input: Input, body: &mut Fields) -> Result<Self, ApiError> {
        Ok(Self {
            warnings: unread_parts(&input).into_iter().collect(),
            grammar: None,
            stop_tokens: stop_tokens(body)?,
            input,
            model: body.take("model")?,
            stream: body.flag("stream")?,
            n: 1,
            max_tokens: None,
            sampling: sampling(body)?,
            seed: seed(body)?,
            prediction: prediction(body)?,
            stops: stops(body, "stop")?,
            ignore_eos: body.flag("ignore_eos")?,
            top_logprobs: 0,
            score_prompt: false,
            capture: None,
            cache_salt: cache_salt(body)?,
            extra: body.object_as("extra")?.unwrap_or_default(),
        })
    }
}

fn unread_parts(input: &Input) -> Option<Value> {
    let Input::Chat(conversation) = input else { return None };
    let count: usize = conversation.messages.iter().map(|message| message.unread_parts).sum();
    let message = format!(
        "this server reads only text, so the model was told that {count} blocks of tools' results are missing"
    );
    (count > 0).then(|| json!({"code": "result_not_text", "message": message}))
}

fn stop_tokens(body: &mut Fields) -> Result<Vec<Token>, ApiError> {
    let tokens: Vec<Token> = body.take("stop_token_ids")?.unwrap_or_default();
    at_most("stop_token_ids", tokens.len(), MAX_STOP_TOKENS, "tokens").map(|()| tokens)
}

/// Reads a limit on generated tokens, which must be at least `least`.
pub fn token_limit(body: &mut Fields, name: &str, least: usize) -> Result<Option<usize>, ApiError> {
    match body.take::<usize>(name)? {
        Some(found) if found < least => {
            Err(body.invalid(name, format!("expected at least {least}, found {found}")))
        }
        limit => Ok(limit),
    }
}

/// Reads `stream_options.include_usage`.
pub fn include_usage(body: &mut Fields) -> Result<bool, ApiError> {
    body.object("stream_options")?.map_or(Ok(false), |mut options| options.flag("include_usage"))
}

/// The sampling fields that a request has.
pub struct SamplingFields {
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<u32>,
    min_p: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    repetition_penalty: Option<f32>,
    min_tokens: usize,
    logit_bias: Vec<(Token, f32)>,
}

impl SamplingFields {
    /// Fills the absent fields from the model's defaults.
    pub fn over(self, model: SamplingDefaults) -> SamplingParams {
        SamplingParams {
            temperature: self.temperature.unwrap_or(model.temperature as f32),
            top_p: self.top_p.unwrap_or(model.top_p as f32),
            top_k: self.top_k.unwrap_or(model.top_k),
            min_p: self.min_p.unwrap_or(model.min_p as f32),
            presence_penalty: self.presence_penalty.unwrap_or(model.presence_penalty as f32),
            frequency_penalty: self.frequency_penalty.unwrap_or(model.frequency_penalty as f32),
            repetition_penalty: self.repetition_penalty.unwrap_or(model.repetition_penalty as f32),
            min_tokens: self.min_tokens,
            logit_bias: self.logit_bias,
        }
    }
}

fn sampling(body: &mut Fields) -> Result<SamplingFields, ApiError> {
    // Other servers write "no limit" as -1.
    let top_k = body.within("top_k", -1..=i64::from(u32::MAX))?;
    Ok(SamplingFields {
        temperature: body.within("temperature", 0.0..=2.0_f32)?,
        top_p: body.within("top_p", 0.0..=1.0_f32)?,
        top_k: top_k.map(|count| u32::try_from(count).unwrap_or(0)),
        min_p: body.within("min_p", 0.0..=1.0_f32)?,
        presence_penalty: body.within("presence_penalty", -2.0..=2.0_f32)?,
        frequency_penalty: body.within("frequency_penalty", -2.0..=2.0_f32)?,
        repetition_penalty: body.within("repetition_penalty", 0.1..=10.0_f32)?,
        min_tokens: body.take("min_tokens")?.unwrap_or(0),
        logit_bias: logit_bias(body)?,
    })
}

fn prediction(body: &mut Fields) -> Result<String, ApiError> {
    let Some(mut prediction) = body.object("prediction")? else { return Ok(String::new()) };
    if let Some(kind) = prediction.take::<String>("type")?.filter(|kind| kind != "content") {
        return Err(prediction.invalid("type", format!("expected `content`, found `{kind}`")));
    }
    conversation::text(&mut prediction, "content")?.ok_or_else(|| prediction.missing("content"))
}

fn cache_salt(body: &mut Fields) -> Result<String, ApiError> {
    let salt: String = body.take("cache_salt")?.unwrap_or_default();
    at_most("cache_salt", salt.len(), MAX_SALT_BYTES, "bytes").map(|()| salt)
}

fn logit_bias(body: &mut Fields) -> Result<Vec<(Token, f32)>, ApiError> {
    let entries: BTreeMap<String, f32> = body.take("logit_bias")?.unwrap_or_default();
    at_most("logit_bias", entries.len(), MAX_LOGIT_BIASES, "entries")?;
    let read = |(key, bias): (String, f32)| match key.parse::<Token>() {
        Ok(token) if bias.abs() <= 100.0 => Ok((token, bias)),
        Ok(_) => Err(body.invalid("logit_bias", format!("expected -100 to 100, found {bias}"))),
        Err(_) => Err(body.invalid("logit_bias", format!("expected a token id, found {key:?}"))),
    };
    entries.into_iter().map(read).collect()
}

fn seed(body: &mut Fields) -> Result<Option<u64>, ApiError> {
    // Other servers write "random" as -1.
    let Some(number) = body.take::<Number>("seed")?.filter(|seed| seed.as_i64() != Some(-1)) else {
        return Ok(None);
    };
    match number.as_u64().or(number.as_i64().map(i64::cast_unsigned)) {
        None => Err(body.invalid("seed", format!("expected a 64-bit integer, found {number}"))),
        seed => Ok(seed),
    }
}

/// Reads a stop string, or a list of them.
pub fn stops(body: &mut Fields, name: &str) -> Result<Vec<String>, ApiError> {
    let mut stops: Vec<String> = match body.value(name) {
        None => Vec::new(),
        Some(Value::String(stop)) => vec![stop],
        Some(other) => decode(name, other)?,
    };
    at_most(name, stops.len(), MAX_STOPS, "strings")?;
    stops
        .iter()
        .try_for_each(|stop| at_most(name, stop.len(), MAX_STOP_BYTES, "bytes in a string"))?;
    stops.retain(|stop| !stop.is_empty());
    Ok(stops)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(body: &str) -> Result<Job, ApiError> {
        Job::read(Input::Prompts(Vec::new()), &mut Fields::parse(body.as_bytes())?)
    }

    #[test]
    fn other_servers_ways_of_asking_for_nothing_are_accepted() {
        let job = read(r#"{"top_k": -1, "seed": -1, "stop": "", "logit_bias": {}, "extra": null}"#)
            .unwrap();
        assert_eq!((job.sampling.top_k, job.seed), (Some(0), None));
        assert!(job.stops.is_empty() && job.sampling.logit_bias.is_empty());
    }

    #[test]
    fn a_bad_setting_is_refused_by_name() {
        for (body, param) in [
            (r#"{"top_p": -3}"#, "top_p"),
            (r#"{"temperature": 1e300}"#, "temperature"),
            (r#"{"seed": 1.5}"#, "seed"),
            (r#"{"stop": ["a", 1]}"#, "stop[1]"),
            (r#"{"logit_bias": {"word": 1}}"#, "logit_bias"),
            (r#"{"extra": []}"#, "extra"),
        ] {
            assert_eq!(read(body).err().unwrap().param(), Some(param));
        }
    }
}
