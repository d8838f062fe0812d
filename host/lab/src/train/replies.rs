//! Turns each assistant's turn into the prompt that the server would build, and the tokens that the
//! model should then write.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ws_chat::{ChatFormat, Conversation, Message, Prepared, ResponseFormat, Role, ToolChoice};
use ws_core::{Family, Token};
use ws_tokenizer::{Part, Tokenizer};
use ws_train::Example;

use super::conversations::Line;

/// Renders conversations as training examples for one model.
pub struct Renderer {
    /// The chat format that the server would use.
    pub chat: ChatFormat,
    /// The model's tokenizer.
    pub tokenizer: Arc<Tokenizer>,
    /// The model's family.
    pub family: Family,
    /// The most tokens in an example.
    pub context_length: usize,
    /// Replies are cut to this many tokens.
    pub reply_tokens: usize,
}

impl Renderer {
    /// An example for each assistant's turn that follows some message.
    pub fn examples(&self, lines: &[Line]) -> Result<Vec<Example>> {
        let mut examples = Vec::new();
        for Line { location, conversation } in lines {
            for (index, message) in conversation.messages.iter().enumerate().skip(1) {
                if message.role == Role::Assistant {
                    let example = self.example(conversation, index);
                    examples
                        .push(example.with_context(|| format!("{location}, messages[{index}]"))?);
                }
            }
        }
        Ok(examples)
    }

    /// The example for the assistant's turn at `index`.
    pub fn example(&self, conversation: &Conversation, index: usize) -> Result<Example> {
        let messages = conversation.messages[..index].to_vec();
        let asked = self.chat.prepare(&Conversation { messages, ..conversation.clone() }, &[])?;
        let (prompt, message) = (asked.prompt().to_vec(), &conversation.messages[index]);
        let mut reply = if self.family == Family::GptOss && message.tool_calls.is_empty() {
            self.harmony_answer(message)?
        } else {
            self.as_history(conversation, message)?
        };
        let stop = reply.iter().position(|token| asked.stop_tokens().contains(token));
        let stop =
            stop.context("the model's chat template does not end this turn with a stop token")?;
        reply.truncate((stop + 1).min(self.reply_tokens));
        let (found, limit) = (prompt.len() + reply.len(), self.context_length);
        ensure!(found <= limit, "expected at most the model's {limit} tokens, found {found}");
        Ok(Example { prompt, reply })
    }

    /// What a message adds to a prompt once it is history. The prompt is a bare one, because some
    /// formats rewrite earlier turns when a later one arrives.
    fn as_history(&self, conversation: &Conversation, message: &Message) -> Result<Vec<Token>> {
        let render = |messages: Vec<Message>| -> Result<Prepared> {
            let bare = Conversation {
                messages,
                tool_choice: ToolChoice::Auto,
                response_format: ResponseFormat::Text,
                tools: conversation.tools.clone(),
                reasoning_effort: conversation.reasoning_effort,
                template_variables: conversation.template_variables.clone(),
                ..Conversation::default()
            };
            Ok(self.chat.prepare(&bare, &[])?)
        };
        let question = Message::new(Role::User, "?");
        let (before, after) =
            (render(vec![question.clone()])?, render(vec![question, message.clone()])?);
        let (before, after) = (before.prompt(), after.prompt());
        let common = before.iter().zip(after).take_while(|(a, b)| a == b).count();
        if common == before.len() {
            return Ok(after[common..].to_vec());
        }
        // The reply's first characters, such as a newline, have merged with the prompt's last.
        let run = after[common..].iter().take_while(|&&token| !self.tokenizer.is_special(token));
        let end = common + run.count();
        let (prompt_end, merged) =
            (self.decode(&before[common..]), self.decode(&after[common..end]));
        let text = merged.strip_prefix(prompt_end.as_str()).context(
            "the model's chat template starts a past assistant's turn differently from a new one",
        )?;
        Ok([self.tokenizer.encode(text)?.as_slice(), &after[end..]].concat())
    }

    /// Renders a final answer as the model generates it. As history, it would lose its reasoning
    /// and end with `<|end|>`.
    fn harmony_answer(&self, message: &Message) -> Result<Vec<Token>> {
        let marker = |name: &str| -> Result<Part<'static>> {
            let token = self.tokenizer.special(name);
            Ok(Part::Token(token.with_context(|| format!("the tokenizer has no {name}"))?))
        };
        let mut parts = Vec::new();
        if let Some(reasoning) = &message.reasoning {
            parts.extend([marker("<|channel|>")?, Part::Text("analysis"), marker("<|message|>")?]);
            parts.extend([Part::Text(reasoning), marker("<|end|>")?]);
            parts.extend([marker("<|start|>")?, Part::Text("assistant")]);
        }
        parts.extend([marker("<|channel|>")?, Part::Text("final"), marker("<|message|>")?]);
        parts.extend([Part::Text(&message.content), marker("<|return|>")?]);
        Ok(self.tokenizer.encode_parts(&parts)?)
    }

    /// The text of some tokens.
    pub fn decode(&self, tokens: &[Token]) -> String {
        self.tokenizer.decode(tokens)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use ws_chat::{FormatOptions, ToolCall};

    use super::*;

    const TEMPLATE: &str = "{% for m in messages %}<|in|>{{ m.role }}:{{ m.content }}<|out|>{% endfor %}\
                            {% if add_generation_prompt %}<|in|>assistant:{% endif %}";
    const HARMONY: [&str; 7] = [
        "<|start|>",
        "<|end|>",
        "<|message|>",
        "<|channel|>",
        "<|constrain|>",
        "<|call|>",
        "<|return|>",
    ];

    /// For a model whose tokens are bytes.
    pub fn renderer(family: Family) -> Renderer {
        let tokenizer = Arc::new(match family {
            Family::GptOss => Tokenizer::of_bytes(&HARMONY, &["<|return|>"], None),
            _ => Tokenizer::of_bytes(&["<|in|>", "<|out|>"], &["<|out|>"], Some(TEMPLATE)),
        });
        let chat = ChatFormat::new(tokenizer.clone(), family, FormatOptions::default());
        Renderer { chat, tokenizer, family, context_length: 4096, reply_tokens: 256 }
    }

    /// The prompts and replies of a call, its result and an answer.
    fn decoded(family: Family) -> Vec<(String, String)> {
        let call = ToolCall {
            id: "1".into(),
            name: "tide".into(),
            arguments: "{}".into(),
            is_text: false,
        };
        let messages = vec![
            Message::new(Role::User, "When?"),
            Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") },
            Message { tool_call_id: Some("1".into()), ..Message::new(Role::Tool, "6") },
            Message { reasoning: Some("Easy.".into()), ..Message::new(Role::Assistant, "At 6.") },
        ];
        let conversation = Conversation { messages, ..Conversation::default() };
        let renderer = renderer(family);
        let examples =
            renderer.examples(&[Line { location: String::new(), conversation }]).unwrap();
        examples
            .iter()
            .map(|example| (renderer.decode(&example.prompt), renderer.decode(&example.reply)))
            .collect()
    }

    #[test]
    fn each_assistant_turn_is_an_example_that_ends_with_its_stop_token() {
        let examples = decoded(Family::Llama);
        assert_eq!(examples[0].0, "<|in|>user:When?<|out|><|in|>assistant:");
        assert!(
            examples[0].1.starts_with("<tool_call>")
                && examples[0].1.ends_with("</tool_call><|out|>")
        );
        assert!(examples[1].0.contains("<tool_response>"));
        assert_eq!(examples[1].1, "At 6.<|out|>");
    }

    #[test]
    fn harmony_replies_are_written_as_the_model_generates_them() {
        let examples = decoded(Family::GptOss);
        assert!(
            examples[0].1.starts_with(" to=functions.tide")
                && examples[0].1.ends_with("{}<|call|>")
        );
        let answer = "<|channel|>analysis<|message|>Easy.<|end|>\
                      <|start|>assistant<|channel|>final<|message|>At 6.<|return|>";
        assert_eq!(examples[1].1, answer);
    }
}
