//! Keeps phrases out of the reply. When one appears, it is undone, and the model goes on from
//! where it began without the token that began it.

use serde::Deserialize;
use ws_guest::{Controller, Result, Tick, Token, decode, request};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    phrases: Vec<String>,
    ignore_case: bool,
    /// After this many, the turn ends just before the next banned phrase.
    max_rewinds: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self { phrases: Vec::new(), ignore_case: false, max_rewinds: 100 }
    }
}

impl Options {
    fn fold(&self, bytes: &[u8]) -> String {
        let text = String::from_utf8_lossy(bytes);
        if self.ignore_case {
            text.chars().flat_map(char::to_lowercase).collect()
        } else {
            text.into()
        }
    }

    fn is_banned(&self, bytes: &[u8]) -> bool {
        let text = self.fold(bytes);
        self.phrases.iter().any(|phrase| text.contains(phrase.as_str()))
    }
}

struct PhraseBan {
    options: Options,
    /// The most bytes in a phrase, and so the most tokens.
    reach: usize,
    text: Vec<u8>,
    /// Each step's token, and where it starts in `text`.
    steps: Vec<(Token, usize)>,
    /// The tokens ruled out at each step, given the steps before it.
    bans: Vec<(usize, Token)>,
    biased: bool,
}

impl Controller for PhraseBan {
    type Options = Options;

    fn start(mut options: Options) -> Result<Self> {
        let lengths = || options.phrases.iter().map(String::len);
        if lengths().next().is_none() || lengths().any(|length| !(1..=128).contains(&length)) {
            return Err("phrases: expected one or more, each of 1 to 128 bytes".into());
        }
        options.phrases =
            options.phrases.iter().map(|text| options.fold(text.as_bytes())).collect();
        // Outside ASCII, a letter's other case may take more bytes.
        let span = |phrase: &String| phrase.len() * if phrase.is_ascii() { 1 } else { 2 };
        let reach = options.phrases.iter().map(span).max().unwrap_or(1).min(256);
        decode::withhold(reach as u32 - 1);
        Ok(Self { options, reach, text: vec![], steps: vec![], bans: vec![], biased: false })
    }

    fn step(&mut self, now: Tick) {
        if std::mem::take(&mut self.biased) {
            decode::bias(&[]);
        }
        let start = self.text.len();
        self.steps.push((now.token, start));
        self.text.extend(visible(now.token));
        // The text before this token was clean, so a phrase can only end in it.
        if self.options.is_banned(&self.text[start.saturating_sub(self.reach - 1)..]) {
            let holds_it =
                |&(_, start): &(Token, usize)| self.options.is_banned(&self.text[start..]);
            let first = self.steps.iter().rposition(holds_it).unwrap_or(0);
            self.retry_from(first);
        }
    }
}

impl PhraseBan {
    /// Each retry adds a ban and lifts only later ones, so no text is ever tried twice.
    fn retry_from(&mut self, first: usize) {
        // After earlier rewinds, the client may have the phrase's start. Undoing the rest will do.
        let undone = decode::rewind((self.steps.len() - first) as u32) as usize;
        // Failing the request is then the only way to keep the phrase from the client.
        assert!(undone > 0, "the host's `guests.max_rewound` is used up");
        if self.options.max_rewinds == 0 {
            decode::halt("phrase-ban: the model keeps returning to a banned phrase");
            return;
        }
        self.options.max_rewinds -= 1;

        let step = self.steps.len() - undone;
        let (token, start) = self.steps[step];
        self.steps.truncate(step);
        self.text.truncate(start);
        self.bans.retain(|&(at, _)| at <= step);
        self.bans.push((step, token));
        let here = self.bans.iter().filter(|&&(at, _)| at == step);
        decode::bias(&here.map(|&(_, token)| (token, decode::NEVER)).collect::<Vec<_>>());
        self.biased = true;
    }
}

/// A token's bytes. The client never sees a special token, so one cannot break up a phrase.
fn visible(token: Token) -> Vec<u8> {
    let bytes = request::spell(&[token]);
    let special = bytes.starts_with(b"<")
        && request::special(&String::from_utf8_lossy(&bytes)) == Some(token);
    if special { Vec::new() } else { bytes }
}

ws_guest::export!(controller: PhraseBan);

#[cfg(test)]
mod tests;
