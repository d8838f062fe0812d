//! Reads a text completion request.

use serde_json::Value;
use ws_runtime::config::ServerConfig;

use crate::api::error::ApiError;
use crate::api::fields::{Fields, at_most, decode, kind};
use crate::api::pipeline::{Input, Job, MAX_TOP_LOGPROBS, Prompt, include_usage, token_limit};
use crate::api::structured;

/// OpenAI's default for this route.
const DEFAULT_MAX_TOKENS: usize = 16;

/// What the reply holds besides the generated text.
pub struct Options {
    /// The prompts, if they are echoed; otherwise none.
    pub echoed: Vec<Prompt>,
    /// The logprobs of the tokens.
    pub logprobs: bool,
    /// Whether logprobs write a token as `token_id:N`.
    pub tokens_as_ids: bool,
    /// The ids of the prompts' and the choices' tokens.
    pub token_ids: bool,
    /// In a stream, a chunk with the usage.
    pub include_usage: bool,
}

/// Takes the route's fields from `body`.
pub fn read(body: &mut Fields, limits: &ServerConfig) -> Result<(Job, Options), ApiError> {
    let prompts = prompts(body.value("prompt").ok_or_else(|| body.missing("prompt"))?)?;
    let n = body.within("n", 1..=limits.max_n)?.unwrap_or(1);
    at_most("prompt", prompts.len(), limits.max_prompts, "prompts (server.max_prompts)")?;
    let most = limits.max_prompts.max(limits.max_n);
    at_most("prompt", prompts.len() * n, most, "choices (prompts times `n`)")?;
    if body.peek("best_of").is_some_and(|best_of| *best_of == n) {
        // The best `n` of `n` are all of them.
        body.value("best_of");
    }
    let echo = body.flag("echo")?;
    let logprobs = body.within("logprobs", 0..=MAX_TOP_LOGPROBS)?;
    let options = Options {
        echoed: if echo { prompts.clone() } else { Vec::new() },
        logprobs: logprobs.is_some(),
        tokens_as_ids: body.flag("return_tokens_as_token_ids")?,
        token_ids: body.flag("return_token_ids")?,
        include_usage: include_usage(body)?,
    };
    let older_limit = token_limit(body, "max_tokens", 0)?.unwrap_or(DEFAULT_MAX_TOKENS);
    let job = Job {
        n,
        max_tokens: token_limit(body, "max_completion_tokens", 0)?.or(Some(older_limit)),
        top_logprobs: logprobs.unwrap_or(0),
        grammar: structured::read(body, limits.max_schema_bytes)?,
        score_prompt: echo && options.logprobs,
        ..Job::read(Input::Prompts(prompts), body)?
    };
    Ok((job, options))
}

fn prompts(value: Value) -> Result<Vec<Prompt>, ApiError> {
    match value {
        Value::Array(batch) if batch.first().is_some_and(|first| !first.is_number()) => {
            (batch.into_iter().enumerate())
                .map(|(index, value)| read_prompt(&format!("prompt[{index}]"), value))
                .collect()
        }
        single => Ok(vec![read_prompt("prompt", single)?]),
    }
}

/// Reads a text or its token ids, which were found at `path`.
pub fn read_prompt(path: &str, value: Value) -> Result<Prompt, ApiError> {
    match value {
        Value::String(text) => Ok(Prompt::Text(text)),
        Value::Array(_) => decode(path, value).map(Prompt::Tokens),
        other => Err(ApiError::invalid(
            path,
            format!("expected a string or an array of token ids, found {}", kind(&other)),
        )),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_prompt_is_text_or_ids_or_a_batch_of_either() {
        let (text, ids) = (Prompt::Text("a".into()), Prompt::Tokens(vec![1, 2]));
        assert_eq!(prompts(json!("a")).unwrap(), vec![text.clone()]);
        assert_eq!(prompts(json!([1, 2])).unwrap(), vec![ids.clone()]);
        assert_eq!(prompts(json!(["a", [1, 2]])).unwrap(), [text, ids]);
        assert_eq!(prompts(json!([[1], [-1]])).unwrap_err().param(), Some("prompt[1][0]"));
    }
}
