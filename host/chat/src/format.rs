//! A model's chat format: renders prompts, and sets up the parsing of replies.

use std::sync::Arc;

use ws_core::reply::ReasoningMarkup;
use ws_core::{Family, Token};
use ws_tokenizer::{ShouldContinue, Tokenizer};

use crate::grammar::Grammars;
use crate::harmony::Harmony;
use crate::reply::Syntax;
use crate::template::Template;
use crate::{Conversation, Error, Grammar, Prepared, ReplyParser, ResponseFormat, Schemas};

/// Settings of a [`ChatFormat`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FormatOptions {
    /// The date that prompts state, as `YYYY-MM-DD`. None is today's, so cached prefixes that hold
    /// it last a day. An empty string leaves the date out of Harmony's system message.
    pub date: Option<String>,
}

/// A conversation as tokens.
pub struct Prompt {
    /// What the model reads.
    pub tokens: Vec<Token>,
    /// Where the content of the last user message or tool result begins.
    last_turn_at: Option<usize>,
}

enum Renderer {
    Harmony(Harmony),
    Template(Box<Template>),
}

/// Prepares requests for one model. It is `Send` and `Sync`.
pub struct ChatFormat {
    tokenizer: Arc<Tokenizer>,
    /// A model that cannot chat can still complete text, so the error waits for a chat request.
    renderer: Result<Renderer, Error>,
    grammars: Grammars,
}

impl ChatFormat {
    /// Harmony for gpt-oss, and the tokenizer's chat template for other families.
    pub fn new(tokenizer: Arc<Tokenizer>, family: Family, options: FormatOptions) -> Self {
        let renderer = match family {
            Family::GptOss => Harmony::new(tokenizer.clone(), options.date).map(Renderer::Harmony),
            _ => Template::new(tokenizer.clone(), options.date)
                .map(|template| Renderer::Template(Box::new(template))),
        };
        let syntax = match &renderer {
            Ok(Renderer::Harmony(harmony)) => Syntax::Harmony(harmony.markers),
            _ => Syntax::Plain,
        };
        Self { grammars: Grammars::new(tokenizer.clone(), syntax), tokenizer, renderer }
    }

    /// Prepares a chat request. This tokenises and may compile a grammar, so it can block.
    pub fn prepare(
        &self,
        conversation: &Conversation,
        stops: &[String],
    ) -> Result<Prepared, Error> {
        self.prepare_rendered(conversation, self.render(conversation, &|_| true)?, stops)
    }

    /// Validates a conversation and renders its prompt. It fails if `proceed` returns false.
    pub fn render(
        &self,
        conversation: &Conversation,
        proceed: ShouldContinue<'_>,
    ) -> Result<Prompt, Error> {
        conversation.validate()?;
        let (tokens, last_turn_at) = match self.renderer()? {
            Renderer::Harmony(harmony) => harmony.render(conversation, proceed)?,
            Renderer::Template(template) => template.render(conversation, proceed)?,
        };
        Ok(Prompt { tokens, last_turn_at })
    }

    /// The schemas that [`Self::prepare_rendered`] will compile, if there are any.
    pub fn schemas(&self, conversation: &Conversation) -> Result<Option<Schemas>, Error> {
        Schemas::of(conversation, self.syntax(conversation, &[])?)
    }

    /// Prepares a chat request whose prompt is already rendered.
    pub fn prepare_rendered(
        &self,
        conversation: &Conversation,
        Prompt { tokens: prompt, last_turn_at }: Prompt,
        stops: &[String],
    ) -> Result<Prepared, Error> {
        let syntax = self.syntax(conversation, &prompt)?;
        let mut parser =
            ReplyParser::new(self.tokenizer.clone(), syntax, stops, !conversation.continues);
        parser.learn_types(conversation.offered_tools());
        if conversation.continues {
            parser.start_in_content();
        }
        let constraint = self.grammars.constraint(conversation, syntax)?;
        let recall_at = self.recall_at(&prompt, last_turn_at);
        Ok(Prepared { prompt, recall_at, parser, sections: None, constraint })
    }

    /// The tokens between a prompt and a visible answer. A Harmony prompt stops before the channel,
    /// and a template may have opened the reasoning.
    pub fn answer_prefix(&self) -> ws_core::Result<Vec<Token>> {
        if self.harmony().is_some() {
            return self.tokenizer.encode_markup("<|channel|>final<|message|>");
        }
        let opened = self.reasoning_markup().filter(|markup| markup.open.is_empty());
        Ok(opened.map(|markup| markup.close.clone()).unwrap_or_default())
    }

    /// The tokens that open and close reasoning; none if the format has no such part.
    pub fn reasoning_markup(&self) -> Option<Arc<ReasoningMarkup>> {
        match self.renderer.as_ref().ok()? {
            Renderer::Harmony(harmony) => Some(harmony.reasoning.clone()),
            Renderer::Template(template) => template.reasoning.clone(),
        }
    }

    fn harmony(&self) -> Option<&Harmony> {
        match &self.renderer {
            Ok(Renderer::Harmony(harmony)) => Some(harmony),
            _ => None,
        }
    }

    fn renderer(&self) -> Result<&Renderer, Error> {
        self.renderer.as_ref().map_err(Error::clone)
    }

    fn syntax(&self, conversation: &Conversation, prompt: &[Token]) -> Result<Syntax, Error> {
        Ok(match self.renderer()? {
            Renderer::Harmony(harmony) => Syntax::Harmony(harmony.markers),
            Renderer::Template(template) => template.syntax(conversation, prompt),
        })
    }

    /// Prepares a plain completion of these tokens, whose reply is content alone.
    pub fn prepare_completion(&self, prompt: Vec<Token>, stops: &[String]) -> Prepared {
        // SentencePiece adds a space at the start of a text. Anywhere else, a leading space is
        // real.
        let starts_text = prompt.last().is_none_or(|&token| self.tokenizer.is_special(token));
        let parser = ReplyParser::new(self.tokenizer.clone(), Syntax::Plain, stops, starts_text);
        let recall_at = self.recall_at(&prompt, None);
        let own = self.syntax(&Conversation::default(), &prompt).ok();
        let sections = own
            .filter(|syntax| !matches!(syntax, Syntax::Plain))
            .map(|syntax| ReplyParser::new(self.tokenizer.clone(), syntax, &[], false));
        Prepared { prompt, recall_at, parser, sections, constraint: None }
    }

    /// The schema that [`Self::constrain_completions`] will compile.
    pub fn completion_schemas(&self, grammar: &Grammar) -> Result<Option<Schemas>, Error> {
        Schemas::of(&completion(grammar), Syntax::Plain)
    }

    /// Makes plain completions follow a grammar.
    pub fn constrain_completions<'a>(
        &self,
        completions: impl Iterator<Item = &'a mut Prepared>,
        grammar: &Grammar,
    ) -> Result<(), Error> {
        let constraint = self.grammars.constraint(&completion(grammar), Syntax::Plain)?;
        completions.for_each(|prepared| prepared.constraint.clone_from(&constraint));
        Ok(())
    }

    fn recall_at(&self, prompt: &[Token], last_turn_at: Option<usize>) -> usize {
        let after_bos = usize::from(prompt.first().copied() == self.tokenizer.bos());
        last_turn_at.unwrap_or(after_bos).min(prompt.len().saturating_sub(1))
    }
}

/// A conversation of no messages stands for a plain completion.
fn completion(grammar: &Grammar) -> Conversation {
    let response_format = ResponseFormat::Grammar(grammar.clone());
    Conversation { response_format, ..Conversation::default() }
}
