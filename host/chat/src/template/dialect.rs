//! How a model writes reasoning and calls, as far as the source of its template shows.

use ws_core::Token;
use ws_core::reply::ReasoningMarkup;
use ws_tokenizer::Tokenizer;

use crate::grammar::can_enforce;
use crate::reply::{
    ARGUMENTS_MARKER, CALL_OPEN, CALLS_MARKER, CallFormat, FUNCTION, GEMMA_CALL_CLOSE,
    GEMMA_CALL_OPEN, GEMMA_QUOTE, ID_MARKER, PARAMETER, ReasoningStart, ReasoningTags,
};
use crate::{Conversation, ReasoningEffort, ResponseFormat, Tool};

const THINK: ReasoningTags = ReasoningTags { open: "<think>", close: "</think>", channel: None };
const MISTRAL_THINK: ReasoningTags =
    ReasoningTags { open: "[THINK]", close: "[/THINK]", channel: None };
const GEMMA_THOUGHT: ReasoningTags =
    ReasoningTags { open: "<|channel>", close: "<channel|>", channel: Some("thought") };
const GEMMA_MODEL_TURN: &str = "<|turn>model\n";
const GEMMA_TURN_END: &str = "<turn|>\n";
/// Enough for a tag and its line breaks, at a byte to a token.
const TAIL_TOKENS: usize = 16;

pub(super) struct Dialect {
    pub reasoning: Option<ReasoningTags>,
    /// Whether the template takes reasoning as a block of the content.
    pub thinks_in_blocks: bool,
    /// None if the template writes no calls that we can read.
    calls: Option<CallFormat>,
}

impl Dialect {
    pub fn of(source: &str, tokenizer: &Tokenizer) -> Self {
        let has = |text: &str| source.contains(text);
        let has_marker = |name: &str| has(name) && tokenizer.special(name).is_some();
        let reasoning = match [GEMMA_THOUGHT.open, GEMMA_THOUGHT.close].into_iter().all(has_marker)
        {
            true => Some(GEMMA_THOUGHT),
            false => [THINK, MISTRAL_THINK].into_iter().find(|it| has(it.open) || has(it.close)),
        };
        let calls = if !has("tools") {
            None
        } else if [GEMMA_CALL_OPEN, GEMMA_CALL_CLOSE, GEMMA_QUOTE].into_iter().all(has_marker) {
            Some(CallFormat::Gemma)
        } else if has(CALL_OPEN) && has(FUNCTION) {
            has(PARAMETER).then_some(CallFormat::Xml)
        } else if has(CALL_OPEN) {
            Some(CallFormat::Tagged)
        } else if has(CALLS_MARKER) && has(ARGUMENTS_MARKER) {
            Some(CallFormat::Named { with_id: has(ID_MARKER) })
        } else if has(CALLS_MARKER) {
            Some(CallFormat::Listed)
        } else {
            (has("<|start_header_id|>ipython") && has(r#"'"parameters": '"#))
                .then_some(CallFormat::Bare)
        };
        let has_blocks = has("'thinking'") || has("\"thinking\"");
        Self { reasoning, thinks_in_blocks: reasoning == Some(MISTRAL_THINK) && has_blocks, calls }
    }

    /// The template's own format for calls, if it can serve this request.
    pub fn native_calls(&self, conversation: &Conversation) -> Option<CallFormat> {
        let tools = conversation.offered_tools();
        let mut made = conversation.messages.iter().flat_map(|message| &message.tool_calls);
        let has_text = tools.iter().any(Tool::takes_text) || made.any(|call| call.is_text);
        let has_format = !tools.is_empty() && conversation.response_format != ResponseFormat::Text;
        self.calls.filter(|format| match format {
            CallFormat::Tagged => true,
            CallFormat::Listed | CallFormat::Named { .. } => !has_text,
            // Nothing would tell a call from an answer in JSON.
            CallFormat::Bare => !has_text && (!has_format || conversation.must_call()),
            CallFormat::Xml | CallFormat::Gemma => !has_text && can_enforce(conversation, *format),
        })
    }

    /// The template's `enable_thinking` for this effort, if that decides it.
    pub fn thinks(&self, effort: ReasoningEffort) -> Option<bool> {
        match (self.reasoning?, effort) {
            (_, ReasoningEffort::Unset) => None,
            (_, ReasoningEffort::Off) => Some(false),
            // Gemma 4 thinks only when it is asked to.
            (tags, _) => (tags == GEMMA_THOUGHT).then_some(true),
        }
    }

    /// What a prompt lacks before the reply. If calls came with content, Gemma 4's template ends
    /// the model's turn after their results and opens no other.
    pub fn missing_turn(&self, prompt: &str) -> &'static str {
        let is_ended = self.calls == Some(CallFormat::Gemma) && prompt.ends_with(GEMMA_TURN_END);
        if is_ended { GEMMA_MODEL_TURN } else { "" }
    }
}

/// Qwen2.5's GGUF files double the braces of their example call, and the model copies them.
pub(super) fn with_single_braces(source: &str) -> String {
    const EXAMPLE: &str = r#"{\"name\": <function-name>, \"arguments\": <args-json-object>}"#;
    source.replace(&["{", EXAMPLE, "}"].concat(), EXAMPLE)
}

pub(super) fn reasoning_start(
    tags: ReasoningTags,
    prompt: &[Token],
    tokenizer: &Tokenizer,
) -> ReasoningStart {
    let tail = tokenizer.decode(&prompt[prompt.len().saturating_sub(TAIL_TOKENS)..]);
    match tail.trim_end() {
        tail if tail.ends_with(&tags.opening()) => ReasoningStart::Opened,
        tail if tail.ends_with(tags.close) => ReasoningStart::Closed,
        _ => ReasoningStart::Optional,
    }
}

/// What a guest forces. `start` is where the model's prompts usually leave the reasoning.
pub(super) fn reasoning_markup(
    tags: ReasoningTags,
    start: ReasoningStart,
    tokenizer: &Tokenizer,
) -> ws_core::Result<ReasoningMarkup> {
    // SentencePiece would put a space before each line break.
    let line = if tags == THINK && !tokenizer.adds_leading_space() { "\n" } else { "" };
    let open = match start {
        ReasoningStart::Opened => String::new(),
        _ => tags.opening() + if tags.channel.is_some() { "\n" } else { line },
    };
    Ok(ReasoningMarkup {
        open: tokenizer.encode_markup(&open)?,
        close: tokenizer.encode_markup(&[line, tags.close, line, line].concat())?,
    })
}
