//! Structured output: schemas and forced calls as llguidance grammars.

mod constraint;
mod lark;
mod schema;

use std::sync::{Arc, OnceLock};

pub(crate) use constraint::ReplyConstraint;
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, INVALID_TOKEN, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use ws_model::{Token, Tokenizer};

use self::lark::Outline;
use self::schema::Schema;
use crate::reply::Syntax;
use crate::{Conversation, Error, ResponseFormat, ToolChoice};

/// The trie cannot hold a longer token.
const MAX_TOKEN_BYTES: usize = 1000;
/// The compiler's advice, which a client has no way to follow.
const ONE_OF_ADVICE: &str = "Enable 'coerce_one_of' option to approximate oneOf with anyOf";

/// Compiles the grammars of one model.
pub(crate) struct Grammars {
    tokenizer: Arc<Tokenizer>,
    /// Holds the token trie, which only a request with a grammar needs.
    factory: OnceLock<Result<ParserFactory, String>>,
}

impl Grammars {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Self {
        Self { tokenizer, factory: OnceLock::new() }
    }

    /// None if any reply will do.
    pub fn constraint(
        &self,
        conversation: &Conversation,
        syntax: Syntax,
    ) -> Result<Option<ReplyConstraint>, Error> {
        let Some(field) = demanding_field(conversation, syntax) else { return Ok(None) };
        let mut schemas = Vec::new();
        let mut outline = Outline {
            functions: Vec::new(),
            must_call: conversation.must_call(),
            free_answer: conversation.response_format == ResponseFormat::Text,
        };
        let only = match &conversation.tool_choice {
            ToolChoice::Function(name) => Some(name),
            _ => None,
        };
        for (index, tool) in conversation.offered_tools().iter().enumerate() {
            if only.is_none_or(|name| *name == tool.name) {
                schemas.push(Schema::arguments(lark::arguments_name(schemas.len()), index, tool)?);
                outline.functions.push(&tool.name);
            }
        }
        if !outline.must_call {
            schemas.extend(Schema::answer(lark::ANSWER, &conversation.response_format)?);
        }

        let stop_tokens = syntax.stop_tokens(&self.tokenizer);
        let factory = self.factory.get_or_init(|| build_factory(&self.tokenizer, &stop_tokens));
        let factory = factory.as_ref().map_err(|cause| Error::new(field, cause))?;
        let mut grammars = vec![GrammarWithLexer::from_lark(outline.lark(syntax, &self.tokenizer))];
        grammars.extend(schemas.iter().map(|schema| schema.grammar.clone()));
        let matcher = compile(factory, grammars).map_err(|cause| {
            // The compiler does not say which schema it failed on.
            let alone = schemas.iter().find_map(|schema| {
                Some((schema.field.as_str(), compile(factory, vec![schema.grammar.clone()]).err()?))
            });
            let (field, cause) = alone.unwrap_or((field, cause));
            let cause = cause.replace(ONE_OF_ADVICE, "Use anyOf");
            Error::new(field, format!("the schema cannot be enforced: {cause}"))
        })?;
        Ok(Some(ReplyConstraint::new(matcher, stop_tokens, self.tokenizer.vocab_size())))
    }
}

/// The request's field that calls for a grammar, if any does.
fn demanding_field(conversation: &Conversation, syntax: Syntax) -> Option<&'static str> {
    // Earlier calls tempt a Harmony model to call again, even with no tools in its prompt.
    let must_not_call = conversation.tool_choice == ToolChoice::None
        && matches!(syntax, Syntax::Harmony(_))
        && conversation.messages.iter().any(|message| !message.tool_calls.is_empty());
    if conversation.must_call() || conversation.offered_tools().iter().any(|tool| tool.strict) {
        Some("tools")
    } else if conversation.response_format != ResponseFormat::Text {
        Some("response_format")
    } else {
        must_not_call.then_some("tool_choice")
    }
}

fn build_factory(tokenizer: &Tokenizer, stop_tokens: &[Token]) -> Result<ParserFactory, String> {
    let size = tokenizer.vocab_size() as u32;
    let words: Vec<Vec<u8>> = (0..size)
        .map(|token| match tokenizer.bytes(token) {
            bytes if bytes.len() > MAX_TOKEN_BYTES => Vec::new(),
            // The prefix keeps a control token from matching text.
            bytes if tokenizer.is_special(token) || stop_tokens.contains(&token) => {
                [&[TokTrie::SPECIAL_TOKEN_MARKER][..], bytes].concat()
            }
            bytes => bytes.to_vec(),
        })
        .collect();
    let end = stop_tokens.iter().copied().find(|&token| token < size).unwrap_or(INVALID_TOKEN);
    let trie = TokTrie::from(&TokRxInfo::new(size, end), &words);
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&environment).map_err(constraint::cause)?;
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}

fn compile(factory: &ParserFactory, grammars: Vec<GrammarWithLexer>) -> Result<Matcher, String> {
    let parser = factory.create_parser(TopLevelGrammar { grammars, max_tokens: None });
    let mut matcher = Matcher::new(parser);
    // This also finds a grammar that compiles but is too costly to start.
    matcher.compute_mask().map_err(constraint::cause)?;
    Ok(matcher)
}
