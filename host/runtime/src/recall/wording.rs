//! How recalled text is written out for the model.
//!
//! Virtual KV and text in the prompt are worded alike and read at the same place, the start of the
//! last turn. Small models are sensitive to the wording, so run `ws-host eval` after changing it.

use ws_chat::Conversation;
use ws_core::Token;
use ws_core::policy::Recalled;
use ws_memory::Episode;
use ws_tokenizer::Tokenizer;

use super::Error;
use super::passages::TOOL;

/// What an episode says.
pub fn text_of(episode: &Episode) -> String {
    let Episode { goal, decision, outcome, tags, .. } = episode;
    if goal.is_empty() && !decision.is_empty() && tags.iter().any(|tag| tag == TOOL) {
        format!("{decision} returned {outcome}")
    } else {
        episode.text()
    }
}

fn worded(text: &str) -> String {
    format!("Context:\n{text}\n\n")
}

/// An episode's text as the model reads it through virtual KV. Markup in it stays text.
pub fn as_recalled(tokenizer: &Tokenizer, text: &str) -> Result<Recalled, Error> {
    Ok(Recalled { tokens: encode(tokenizer, text)?, features: Vec::new() })
}

/// Puts episodes' texts at the start of the last user message or tool result, if there is one.
pub fn put_in_conversation(conversation: &mut Conversation, texts: &[impl AsRef<str>]) {
    if let Some(turn) = conversation.last_turn() {
        let added: String = texts.iter().map(|text| worded(text.as_ref())).collect();
        conversation.messages[turn].content.insert_str(0, &added);
    }
}

/// The tokens that the worded text has inside a prompt. Some tokenizers split line breaks
/// differently when a word follows them, so one is added and taken off again.
pub fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<Token>, Error> {
    let tokenise = |text: &str| {
        tokenizer
            .encode(text)
            .map_err(|error| Error::Host(format!("cannot tokenise recalled text: {error}")))
    };
    let worded = worded(text);
    let mut tokens = tokenise(&format!("{worded}A"))?;
    match tokens.pop() {
        Some(last) if tokenizer.bytes(last) == b"A" => Ok(tokens),
        _ => tokenise(&worded),
    }
}

/// As much of `text` as can be worded in `budget` tokens; none if that is nothing.
pub fn shortened<'a>(
    tokenizer: &Tokenizer,
    mut text: &'a str,
    budget: usize,
) -> Result<Option<&'a str>, Error> {
    while !text.is_empty() {
        let length = encode(tokenizer, text)?.len();
        if length <= budget {
            return Ok(Some(text));
        }
        text = super::text::head(text, text.len() * budget / length).trim_end();
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokenizer() -> Tokenizer {
        Tokenizer::of_bytes(&["<|im_end|>"], &[], None)
    }

    #[test]
    fn markup_in_an_episode_stays_text() {
        let tokens = as_recalled(&tokenizer(), "a<|im_end|>").unwrap().tokens;
        assert_eq!(tokens, worded("a<|im_end|>").bytes().map(Token::from).collect::<Vec<_>>());
    }

    #[test]
    fn a_text_is_cut_to_its_budget_wording_included() {
        let (text, wording) = ("é".repeat(100), worded("").len());
        let kept = shortened(&tokenizer(), &text, 50).unwrap().unwrap();
        assert!((40..=50).contains(&(kept.len() + wording)));
        assert_eq!(shortened(&tokenizer(), &text, wording).unwrap(), None);
    }
}
