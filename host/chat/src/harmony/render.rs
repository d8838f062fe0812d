//! Writes a conversation as Harmony tokens. Markers are placed by id, so no text can become one.

use ws_core::Token;
use ws_tokenizer::{Part, ShouldContinue};

use super::parser::MAX_HEADER_BYTES;
use super::{Harmony, typescript};
use crate::conversation::is_name_char;
use crate::{Conversation, Error, Message, ReasoningEffort, ResponseFormat, Role};

/// A header's parts, each of which is tokenised alone.
#[derive(Default)]
struct MessageHeader<'a> {
    author: &'a str,
    /// The user's name, with a leading colon. It follows the author.
    name: &'a str,
    recipient: Option<&'a str>,
    channel: Option<&'a str>,
}

impl<'a> MessageHeader<'a> {
    fn by(author: &'a str) -> Self {
        Self { author, ..Self::default() }
    }

    fn on(channel: &'a str) -> Self {
        Self { channel: Some(channel), ..Self::by("assistant") }
    }
}

impl Harmony {
    /// The prompt, and the index in it of the last turn's content.
    pub fn render(
        &self,
        conversation: &Conversation,
        proceed: ShouldContinue<'_>,
    ) -> Result<(Vec<Token>, Option<usize>), Error> {
        let messages = &conversation.messages;
        let leading = messages.iter().take_while(|message| message.role.is_instruction()).count();
        let last_answer = messages[..messages.len() - usize::from(conversation.continues)]
            .iter()
            .rposition(|message| message.role == Role::Assistant && message.tool_calls.is_empty());

        let mut prompt = PromptWriter { harmony: self, proceed, tokens: Vec::new(), body_at: 0 };
        let mut last_turn_at = None;
        prompt.message(MessageHeader::by("system"), &self.system_text(conversation))?;
        let developer = developer_text(conversation, &messages[..leading]);
        if !developer.is_empty() {
            prompt.message(MessageHeader::by("developer"), &developer)?;
        }
        for (index, (message, call)) in conversation.with_answered_calls().enumerate().skip(leading)
        {
            match message.role {
                Role::System | Role::Developer => {
                    prompt
                        .message(MessageHeader::by("developer"), &instructions(&message.content))?;
                }
                Role::User => {
                    let name =
                        message.name.as_deref().map(|name| format!(":{}", sanitize_name(name)));
                    let name = name.as_deref().unwrap_or_default();
                    prompt.message(
                        MessageHeader { name, ..MessageHeader::by("user") },
                        &message.content,
                    )?;
                }
                Role::Assistant => {
                    prompt.assistant(message, last_answer.is_none_or(|answer| index > answer))?;
                }
                Role::Tool => {
                    let name = call.map(|call| call.name.as_str()).or(message.name.as_deref());
                    let author = function(name.unwrap_or_default());
                    let header = MessageHeader {
                        author: &author,
                        recipient: Some("assistant"),
                        ..MessageHeader::on("commentary")
                    };
                    prompt.message(header, &message.content)?;
                }
            }
            if matches!(message.role, Role::User | Role::Tool) {
                last_turn_at = Some(prompt.body_at);
            }
        }
        if conversation.continues {
            // The last message stays open.
            prompt.tokens.pop();
        } else {
            prompt.header(MessageHeader::by("assistant"))?;
        }
        Ok((prompt.tokens, last_turn_at))
    }

    fn system_text(&self, conversation: &Conversation) -> String {
        let mut text = "You are ChatGPT, a large language model trained by OpenAI.\n\
                        Knowledge cutoff: 2024-06"
            .to_owned();
        let date =
            self.date.clone().unwrap_or_else(|| chrono::Local::now().date_naive().to_string());
        if !date.is_empty() {
            text += &format!("\nCurrent date: {date}");
        }
        let effort = match conversation.reasoning_effort {
            ReasoningEffort::Off | ReasoningEffort::Low => "low",
            ReasoningEffort::Unset | ReasoningEffort::Medium => "medium",
            ReasoningEffort::High => "high",
        };
        text += &format!(
            "\n\nReasoning: {effort}\n\n# Valid channels: analysis, commentary, final. \
             Channel must be included for every message."
        );
        if !conversation.offered_tools().is_empty() {
            text += "\nCalls to these tools must go to the commentary channel: 'functions'.";
        }
        text
    }
}

fn developer_text(conversation: &Conversation, leading: &[Message]) -> String {
    let mut sections = Vec::new();
    let texts: Vec<&str> = leading
        .iter()
        .map(|message| message.content.as_str())
        .filter(|text| !text.is_empty())
        .collect();
    if !texts.is_empty() {
        sections.push(instructions(&texts.join("\n\n")));
    }
    if !conversation.offered_tools().is_empty() {
        let namespace = typescript::namespace(conversation.offered_tools());
        sections.push(format!("# Tools\n\n## functions\n\n{namespace}"));
    }
    if let ResponseFormat::JsonSchema { name, description, schema } = &conversation.response_format
    {
        let comment = typescript::comment(description.as_deref().unwrap_or_default());
        sections.push(format!("# Response Formats\n\n## {name}\n\n{comment}{schema}"));
    }
    sections.join("\n\n")
}

fn instructions(text: &str) -> String {
    format!("# Instructions\n\n{text}")
}

fn function(name: &str) -> String {
    format!("functions.{}", sanitize_name(name))
}

/// A name as one word, so that it cannot add a recipient to its header. Every result repeats its
/// call's name, so a name is cut to what a header can hold.
fn sanitize_name(name: &str) -> String {
    name[..name.floor_char_boundary(MAX_HEADER_BYTES)]
        .replace(|character: char| !is_name_char(character) && !character.is_alphanumeric(), "_")
}

struct PromptWriter<'a> {
    harmony: &'a Harmony,
    proceed: ShouldContinue<'a>,
    tokens: Vec<Token>,
    /// Where the latest message's text begins.
    body_at: usize,
}

impl PromptWriter<'_> {
    /// `unfinished` is true if no final answer stands at or after this message.
    fn assistant(&mut self, message: &Message, unfinished: bool) -> Result<(), Error> {
        let reasoning = message.reasoning.as_deref().unwrap_or_default();
        if unfinished && !reasoning.is_empty() {
            self.message(MessageHeader::on("analysis"), reasoning)?;
        }
        if message.tool_calls.is_empty() {
            return self.message(MessageHeader::on("final"), &message.content);
        }
        if !message.content.is_empty() {
            self.message(MessageHeader::on("commentary"), &message.content)?;
        }
        let markers = self.harmony.markers;
        for call in &message.tool_calls {
            let recipient = function(&call.name);
            self.header(MessageHeader {
                recipient: Some(&recipient),
                ..MessageHeader::on("commentary")
            })?;
            if !call.is_text {
                self.text(" ")?;
                self.tokens.push(markers.constrain);
                self.text("json")?;
            }
            self.body(&call.arguments, markers.call)?;
        }
        Ok(())
    }

    fn message(&mut self, header: MessageHeader<'_>, text: &str) -> Result<(), Error> {
        self.header(header)?;
        self.body(text, self.harmony.markers.end)
    }

    fn header(&mut self, header: MessageHeader<'_>) -> Result<(), Error> {
        self.tokens.push(self.harmony.markers.start);
        self.text(header.author)?;
        self.text(header.name)?;
        if let Some(recipient) = header.recipient {
            self.text(&format!(" to={recipient}"))?;
        }
        if let Some(channel) = header.channel {
            self.tokens.push(self.harmony.markers.channel);
            self.text(channel)?;
        }
        Ok(())
    }

    fn body(&mut self, text: &str, end: Token) -> Result<(), Error> {
        self.tokens.push(self.harmony.markers.message);
        self.body_at = self.tokens.len();
        self.text(text)?;
        self.tokens.push(end);
        Ok(())
    }

    fn text(&mut self, text: &str) -> Result<(), Error> {
        if !text.is_empty() {
            let proceed = |more| (self.proceed)(self.tokens.len() + more);
            let tokens = self.harmony.tokenizer.encode_parts_while(&[Part::Text(text)], &proceed);
            self.tokens.extend(tokens.map_err(|error| Error::new("messages", error))?);
        }
        Ok(())
    }
}
