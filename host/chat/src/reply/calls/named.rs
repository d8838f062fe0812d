//! Mistral's call, after its opening marker: `NAME[ARGS]{...}`, perhaps with `[CALL_ID]ID` between.

use ws_core::reply::Section;

use super::{ARGUMENTS_MARKER, Call, ID_MARKER, Progress};
use crate::conversation::is_name_char;
use crate::deltas::Deltas;

const MAX_HEAD_BYTES: usize = 256;

#[derive(Clone, Default)]
pub(super) struct NamedScanner {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl NamedScanner {
    pub fn push(&mut self, call: &mut Call, character: char, out: &mut Deltas) -> Progress {
        if !call.named {
            return head(call, character, out);
        }
        if self.in_string {
            self.in_string = self.escaped || character != '"';
            self.escaped = !self.escaped && character == '\\';
        } else {
            match (self.depth, character) {
                (_, '{') => self.depth += 1,
                (0, _) if character.is_whitespace() => return Progress::Open,
                (0, _) => return Progress::Rejected,
                (_, '}') => self.depth -= 1,
                (_, '"') => self.in_string = true,
                _ => {}
            }
        }
        (call.streaming, call.sent_arguments) = (true, true);
        out.text(Section::Call(call.index), character.encode_utf8(&mut [0; 4]));
        if self.depth == 0 { Progress::Closed } else { Progress::Open }
    }
}

fn head(call: &mut Call, character: char, out: &mut Deltas) -> Progress {
    if call.raw.len() >= MAX_HEAD_BYTES {
        return Progress::Rejected;
    }
    call.raw.push(character);
    let Some(head) = call.raw.strip_suffix(ARGUMENTS_MARKER) else { return Progress::Open };
    let name = head.split_once(ID_MARKER).map_or(head, |(name, _)| name).trim();
    if name.is_empty() || !name.chars().all(is_name_char) {
        return Progress::Closed;
    }
    out.call(call.index, name.to_owned());
    call.named = true;
    Progress::Open
}
