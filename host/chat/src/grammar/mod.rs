//! Structured output: schemas and forced calls as llguidance grammars.

mod constraint;
mod gbnf;
mod lark;
mod native;
mod schema;
mod vocabulary;

use std::sync::{Arc, OnceLock};
use std::thread;

pub(crate) use constraint::ReplyConstraint;
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::toktrie::TokEnv;
use llguidance::{Matcher, ParserFactory};
use serde::{Deserialize, Serialize};
use serde_json::json;
use ws_core::Token;
use ws_tokenizer::Tokenizer;

use self::lark::ReplyShape;
use self::native::Translator;
pub use self::schema::Grammar;
use self::schema::{MAX_OPTIONAL, Schema};
use self::vocabulary::Vocabulary;
use crate::reply::{CallFormat, GEMMA_QUOTE, Syntax, TaggedRules};
use crate::{Conversation, Error, ResponseFormat, Tool, ToolChoice};

/// Enough for a chain of about two thousand `$ref`s.
const TRIAL_STACK_BYTES: usize = 32 << 20;

/// Compiles the grammars of one model.
pub(crate) struct Grammars {
    tokenizer: Arc<Tokenizer>,
    /// How the model writes a chat's reply.
    syntax: Syntax,
    /// Holds the token trie, which only a request with a grammar needs.
    factory: OnceLock<Result<ParserFactory, String>>,
}

impl Grammars {
    pub fn new(tokenizer: Arc<Tokenizer>, syntax: Syntax) -> Self {
        Self { tokenizer, syntax, factory: OnceLock::new() }
    }

    /// Compiles the reply's grammar; none if the reply is unconstrained.
    pub fn constraint(
        &self,
        conversation: &Conversation,
        syntax: Syntax,
    ) -> Result<Option<ReplyConstraint>, Error> {
        let Some(schemas) = Schemas::of(conversation, syntax)? else { return Ok(None) };
        let shape = ReplyShape {
            tools: callable(conversation).map(|(_, tool)| tool).collect(),
            starts_text: !conversation.messages.is_empty(),
            must_call: conversation.must_call(),
            free_answer: conversation.response_format == ResponseFormat::Text,
        };
        let stop_tokens = syntax.stop_tokens(&self.tokenizer);
        let build = || build_factory(&self.tokenizer, &self.syntax.stop_tokens(&self.tokenizer));
        let factory = self.factory.get_or_init(build);
        let factory = factory.as_ref().map_err(|cause| Error::new(&schemas.field, cause))?;
        let lark = shape.lark(syntax, &self.tokenizer);
        let matcher = schemas.compile(factory, lark, 2 * TRIAL_STACK_BYTES)?;
        let free_text = shape.free_answer && !shape.must_call;
        Ok(Some(ReplyConstraint::new(matcher, stop_tokens, self.tokenizer.vocab_size(), free_text)))
    }
}

/// The schemas that one reply must follow.
///
/// The compiler recurses on them, and can take memory that is exponential in their size. Neither
/// fault can be caught, so a server sends them to another process for a [`Schemas::trial`] first.
#[derive(Serialize, Deserialize)]
pub struct Schemas {
    /// The field of the request that calls for a grammar.
    pub field: String,
    schemas: Vec<Schema>,
}

impl Schemas {
    /// Collects the request's schemas; none if the reply is unconstrained.
    pub(crate) fn of(conversation: &Conversation, syntax: Syntax) -> Result<Option<Self>, Error> {
        let Some(field) = constraining_field(conversation, syntax) else { return Ok(None) };
        if conversation.continues {
            let problem = format!("a message cannot be continued under the grammar for `{field}`");
            return Err(Error::new("continue_final_message", problem));
        }
        let format = match syntax {
            Syntax::Tagged(TaggedRules { calls: Some(calls), .. }) => calls.format,
            _ => CallFormat::default(),
        };
        let mut schemas = argument_schemas(conversation, format)?;
        if !conversation.must_call() {
            schemas.extend(Schema::answer(lark::ANSWER, &conversation.response_format)?);
        }
        Ok(Some(Self { field: field.into(), schemas }))
    }

    /// Compiles the schemas on half the usual stack and with no model. If this returns at all,
    /// preparing the request will not crash either. The result holds the grammar's memory.
    pub fn trial(&self) -> Result<impl Sized, Error> {
        let tokenizer = Arc::new(Tokenizer::of_bytes(&["<end>", GEMMA_QUOTE], &["<end>"], None));
        let factory = build_factory(&tokenizer, tokenizer.stop_tokens())
            .map_err(|cause| Error::new(&self.field, cause))?;
        let names = self.schemas.iter().filter_map(|schema| schema.grammar.name.as_deref());
        let choices: String = names.map(|name| format!(" | @{name}")).collect();
        self.compile(&factory, format!("start: \"?\"{choices}\n"), TRIAL_STACK_BYTES)
    }

    fn compile(
        &self,
        factory: &ParserFactory,
        lark: String,
        stack: usize,
    ) -> Result<Matcher, Error> {
        let mut grammars = vec![GrammarWithLexer::from_lark(lark)];
        grammars.extend(self.schemas.iter().map(|schema| schema.enforced().clone()));
        let work = || {
            compile(factory, grammars).map_err(|cause| {
                // The compiler does not say which schema it failed on. Its complaint about a schema
                // as the client wrote it also quotes no rules of ours.
                let alone = self.schemas.iter().find_map(|schema| {
                    Some((schema, compile(factory, vec![schema.grammar.clone()]).err()?))
                });
                let (field, what, cause) =
                    alone.map_or((&self.field, "schema", cause), |(it, cause)| {
                        (
                            &it.field,
                            it.grammar.lark_grammar.as_ref().map_or("schema", |_| "grammar"),
                            cause,
                        )
                    });
                Error::new(field, format!("the {what} cannot be enforced: {cause}"))
            })
        };
        thread::scope(|scope| {
            let builder = thread::Builder::new().name("grammar".into()).stack_size(stack);
            let thread = builder.spawn_scoped(scope, work).map_err(|error| {
                Error::new(&self.field, format!("no thread can compile the schema: {error}"))
            })?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

/// The tools that the reply may call, each with its index in the request.
fn callable(conversation: &Conversation) -> impl Iterator<Item = (usize, &Tool)> {
    conversation.offered_tools().iter().enumerate().filter(|(_, tool)| {
        !matches!(&conversation.tool_choice, ToolChoice::Function(name) if *name != tool.name)
    })
}

/// The schema of each tool that may be called, for calls in this format.
fn argument_schemas(conversation: &Conversation, format: CallFormat) -> Result<Vec<Schema>, Error> {
    // A tool that takes text needs a grammar, but that must not make the others' schemas fail.
    let is_lax = !conversation.must_call() && conversation.tools.iter().any(Tool::takes_text);
    let any_object = Tool { parameters: Some(json!({"type": "object"})), ..Tool::default() };
    let (mut schemas, mut translator) = (Vec::new(), Translator::new(format));
    for (index, tool) in callable(conversation) {
        let tool =
            if is_lax && !tool.is_strict() && !tool.takes_text() { &any_object } else { tool };
        let mut schema = Schema::arguments(lark::arguments_name(schemas.len()), index, tool)?;
        if !format.is_json() {
            let json = schema.grammar.json_schema.as_ref();
            let lark = json
                .and_then(|json| translator.arguments(json, tool.is_strict()))
                .ok_or_else(|| {
                    Error::new(
                        &schema.field,
                        "the schema cannot be enforced in the model's own calls",
                    )
                })?;
            let name = schema.grammar.name.clone();
            schema.native = Some(GrammarWithLexer { name, ..GrammarWithLexer::from_lark(lark) });
        }
        schemas.push(schema);
    }
    Ok(schemas)
}

/// Whether calls in this format can be held to all that the request demands of them.
pub(crate) fn can_enforce(conversation: &Conversation, format: CallFormat) -> bool {
    let is_free =
        !constrains_calls(conversation) && conversation.response_format == ResponseFormat::Text;
    format.is_json() || is_free || argument_schemas(conversation, format).is_ok()
}

/// Whether the request's tools call for a grammar.
fn constrains_calls(conversation: &Conversation) -> bool {
    let is_strict = |tool: &Tool| tool.is_strict() || tool.takes_text();
    conversation.must_call() || conversation.offered_tools().iter().any(is_strict)
}

/// The request's field that calls for a grammar, if any does.
fn constraining_field(conversation: &Conversation, syntax: Syntax) -> Option<&'static str> {
    // Earlier calls tempt a Harmony model to call again, even with no tools in its prompt.
    let must_not_call = conversation.tool_choice == ToolChoice::None
        && !conversation.continues
        && matches!(syntax, Syntax::Harmony(_))
        && conversation.messages.iter().any(|message| !message.tool_calls.is_empty());
    if constrains_calls(conversation) {
        Some("tools")
    } else if matches!(conversation.response_format, ResponseFormat::Grammar(_)) {
        Some("structured_outputs")
    } else if conversation.response_format != ResponseFormat::Text {
        Some("response_format")
    } else {
        must_not_call.then_some("tool_choice")
    }
}

fn build_factory(
    tokenizer: &Arc<Tokenizer>,
    stop_tokens: &[Token],
) -> Result<ParserFactory, String> {
    let environment: TokEnv = Arc::new(Vocabulary::new(tokenizer.clone(), stop_tokens));
    let mut factory = ParserFactory::new_simple(&environment).map_err(constraint::cause)?;
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    // The defaults give out at about 400 optional properties.
    limits.max_items_in_row = 16 * MAX_OPTIONAL;
    limits.step_max_items = 500 * MAX_OPTIONAL;
    Ok(factory)
}

fn compile(factory: &ParserFactory, grammars: Vec<GrammarWithLexer>) -> Result<Matcher, String> {
    let parser = factory.create_parser(TopLevelGrammar { grammars, max_tokens: None });
    let mut matcher = Matcher::new(parser);
    // This also finds a grammar that compiles but is too costly to start.
    matcher.compute_mask().map_err(constraint::cause)?;
    Ok(matcher)
}
