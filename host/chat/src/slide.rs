//! Fitting a conversation into a window by leaving out its oldest messages.
//!
//! A template may render a message differently depending on its position, so each shortened
//! conversation is rendered afresh. The model then reads a prompt that a client could have sent.

use std::ops::Range;

use ws_core::Token;
use ws_tokenizer::ShouldContinue;

use crate::{ChatFormat, Conversation, Message, Prompt, Role};

/// A prompt that fits its window.
pub struct TruncatedPrompt {
    /// What the model reads.
    pub prompt: Prompt,
    /// The number of leading tokens that hold the instructions and the tools.
    pub pinned: usize,
    /// What was left out of the conversation.
    pub cut: Truncation,
}

/// The part of a conversation that was left out of its prompt.
#[derive(Clone, Debug, Default)]
pub struct Truncation {
    /// Messages before this index are left out, apart from instructions and `task`.
    first: usize,
    /// The last user message, if it is kept although it comes before `first`.
    task: Option<usize>,
    /// A message that loses its middle, and those bytes, counted from the end of its content.
    middle: Option<(usize, Range<usize>)>,
}

impl Truncation {
    /// Whether any of these bytes of a message are left out. They are counted from the end of its
    /// content, since recalled text may have been put before it.
    pub fn loses(&self, index: usize, role: &str, bytes: Range<usize>) -> bool {
        let overlaps = |(shortened, lost): &(usize, Range<usize>)| {
            *shortened == index && lost.start < bytes.end && bytes.start < lost.end
        };
        let is_instruction = [Role::System.name(), Role::Developer.name()].contains(&role);
        !(is_instruction || self.keeps(index)) || self.middle.as_ref().is_some_and(overlaps)
    }

    fn keeps(&self, index: usize) -> bool {
        index >= self.first || self.task == Some(index)
    }

    fn apply(&self, conversation: &Conversation) -> Conversation {
        let mut messages = Vec::new();
        let mut has_call = false;
        for (index, (message, call)) in conversation.with_answered_calls().enumerate() {
            if !(message.role.is_instruction() || self.keeps(index)) {
                continue;
            }
            let mut message = message.clone();
            has_call |= !message.tool_calls.is_empty();
            // A result whose call is left out must name the function itself.
            if let Some(call) = call.filter(|_| !has_call) {
                message.name = Some(call.name[..call.name.floor_char_boundary(256)].to_owned());
            }
            if let Some((_, lost)) = self.middle.as_ref().filter(|middle| middle.0 == index) {
                let content = &mut message.content;
                let start = content.floor_char_boundary(content.len() - lost.end);
                let end = content.ceil_char_boundary(content.len() - lost.start);
                content.replace_range(start..end, "\n");
            }
            messages.push(message);
        }
        conversation.with_messages(messages)
    }
}

struct Slider<'a> {
    format: &'a ChatFormat,
    conversation: &'a Conversation,
    proceed: ShouldContinue<'a>,
}

impl ChatFormat {
    /// Shortens `whole`, the conversation's prompt, if it does not fit in
    /// `window(pinned, recalled)` tokens.
    /// A shortened prompt leaves a quarter of the room for the reply, where whole messages allow
    /// that. None if the instructions and the tools leave no room, or if `proceed` returns false.
    pub fn slide(
        &self,
        conversation: &Conversation,
        whole: Prompt,
        window: impl Fn(usize, usize) -> usize,
        proceed: ShouldContinue<'_>,
    ) -> Option<TruncatedPrompt> {
        let slider = Slider { format: self, conversation, proceed };
        let messages = &conversation.messages;
        let leading = messages.iter().take_while(|message| message.role.is_instruction()).count();
        let fixed = slider.shared_tokens(&messages[..leading], &whole.tokens);
        let limit = window(fixed, conversation.recalled_tokens);
        // Counting recalled text as fixed makes the cut fall where it would without that text.
        let reserved = fixed + limit - window(fixed, 0);
        let (cut, prompt) = match whole.tokens.len() < limit {
            true => (Truncation::default(), whole),
            false => slider.shorten(reserved, limit, whole.tokens.len())?,
        };
        // Instructions later in the conversation are pinned too, so that a context shift keeps
        // them.
        let kept = cut.apply(conversation).messages;
        let pinned = match kept.iter().rposition(|message| message.role.is_instruction()) {
            Some(last) if last >= leading => slider.shared_tokens(&kept[..=last], &prompt.tokens),
            _ => fixed,
        };
        Some(TruncatedPrompt { prompt, pinned: pinned.max(fixed), cut })
    }
}

impl Slider<'_> {
    /// How many tokens at the start of `prompt` follow from the tools and these first messages.
    fn shared_tokens(&self, first: &[Message], prompt: &[Token]) -> usize {
        let messages = first.iter().cloned().chain([Message::new(Role::User, "\u{1}")]).collect();
        let probe = self.format.render(&self.conversation.with_messages(messages), self.proceed);
        probe.map_or(0, |probe| probe.tokens.iter().zip(prompt).take_while(|(a, b)| a == b).count())
    }

    /// None if the prompt has over `max_tokens` tokens, or the template refuses what is left.
    fn render(&self, cut: Truncation, max_tokens: usize) -> Option<(Truncation, Prompt)> {
        let proceed = |tokens| tokens <= max_tokens && (self.proceed)(tokens);
        let prompt = self.format.render(&cut.apply(self.conversation), &proceed).ok()?;
        (prompt.tokens.len() <= max_tokens).then_some((cut, prompt))
    }

    /// Binary-searches `count` cuts, ordered by how much they keep, for the largest that fits.
    fn largest(
        &self,
        count: usize,
        max_tokens: usize,
        nth: impl Fn(usize) -> Truncation,
    ) -> Option<(Truncation, Prompt)> {
        let (mut low, mut high, mut best) = (0, count, None);
        while low < high {
            let middle = low.midpoint(high);
            match self.render(nth(middle), max_tokens) {
                Some(found) => (low, best) = (middle + 1, Some(found)),
                None => high = middle,
            }
        }
        best
    }

    fn shorten(&self, fixed: usize, limit: usize, whole: usize) -> Option<(Truncation, Prompt)> {
        let messages = &self.conversation.messages;
        let share = |quarters: usize| fixed + limit.saturating_sub(fixed) * quarters / 4;
        let last = messages.iter().rposition(|message| !message.role.is_instruction())?;
        let task = messages.iter().rposition(|message| message.role == Role::User);

        // A cut falls before a user's message. In the agent loop after the last one, it falls
        // before a call, and the message that set the task stays.
        let begins_turn = |&index: &usize| match messages[index].role {
            Role::User => true,
            Role::Assistant => task.is_none_or(|task| index > task),
            _ => false,
        };
        let turns: Vec<usize> = (0..=last).rev().filter(begins_turn).collect();
        let from = |first: usize| Truncation { first, task, middle: None };
        if let Some(found) = self.largest(turns.len(), share(3), |nth| from(turns[nth])) {
            return Some(found);
        }
        let last_turn = turns.first().copied().unwrap_or(last);
        let minimal = [
            from(last_turn),
            from(last),
            Truncation { task: None, ..from(last_turn) },
            Truncation { task: None, ..from(last) },
        ];
        if let Some(found) =
            minimal.iter().find_map(|cut| self.render(cut.clone(), limit.saturating_sub(1)))
        {
            return Some(found);
        }

        let length = messages[last].content.len();
        let keeping = |cut: &Truncation, bytes: usize| Truncation {
            middle: Some((last, bytes / 2..length - bytes.div_ceil(2))),
            ..cut.clone()
        };
        let leaves_room = |cut: &&Truncation| self.render(keeping(cut, 0), share(2)).is_some();
        let cut = minimal.iter().find(leaves_room).unwrap_or(&minimal[3]);
        // Searching in steps of about a hundredth of what will fit saves most of the renders.
        let step = (length * limit / whole / 100).max(1);
        self.largest(length / step, share(3), |nth| keeping(cut, (nth + 1) * step))
    }
}
