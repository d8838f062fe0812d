//! JSON as other programs write it: in lines or in an array, and with halves of surrogate pairs.

use std::borrow::Cow;

use serde_json::value::RawValue;

/// Replaces each `\uD800` to `\uDFFF` that lacks its partner with `\uFFFD`. JavaScript writes those
/// when it cuts a string inside an emoji, and serde_json refuses them.
pub fn mend_surrogates(json: &[u8]) -> Cow<'_, [u8]> {
    let unit = |at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let (mut mended, mut at) = (Cow::Borrowed(json), 0);
    while let Some(gap) = json.iter().skip(at).position(|&byte| byte == b'\\') {
        at += gap;
        at += match unit(at) {
            Some(0xd800..=0xdbff) if matches!(unit(at + 6), Some(0xdc00..=0xdfff)) => 12,
            Some(0xd800..=0xdfff) => {
                mended.to_mut()[at..at + 6].copy_from_slice(br"\uFFFD");
                6
            }
            _ => 2,
        };
    }
    mended
}

/// The most values that are parsed for one request's body, and again for its calls' arguments. A
/// parsed value is many times larger than its text can be.
pub const MAX_VALUES: usize = 1 << 20;

/// The deepest nesting in a text, and about how many values it has, found without parsing it.
pub fn depth_and_values(json: &[u8]) -> (usize, usize) {
    let (mut depth, mut deepest, mut values) = (0_usize, 0, 0);
    let (mut in_string, mut escaped) = (false, false);
    for &byte in json {
        match byte {
            _ if escaped => escaped = false,
            b'\\' if in_string => escaped = true,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b'[' | b'{' => (depth, values) = (depth + 1, values + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    (deepest, values)
}

/// Why a file's array could not be read.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct BadArray {
    /// Counted from 1.
    pub line: usize,
    /// What the parser found there.
    pub cause: String,
}

/// The lines that are not blank, trimmed, with their numbers.
pub fn lines(text: &str) -> Vec<(usize, &str)> {
    (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty()).collect()
}

/// The records of a file, each with the line that it begins on: the items of its one JSON array,
/// or else its lines that are not blank.
pub fn records(text: &str) -> Result<Vec<(usize, &str)>, BadArray> {
    if !text.trim_start().starts_with('[') {
        return Ok(lines(text));
    }
    let items: Vec<&RawValue> = serde_json::from_str(text).map_err(|error| BadArray {
        line: error.line(),
        cause: format!("the JSON array is not valid: {error}"),
    })?;
    let (mut line, mut counted) = (1, 0);
    let numbered = items.into_iter().map(RawValue::get).map(|item| {
        let start = item.as_ptr().addr() - text.as_ptr().addr();
        line += text[counted..start].matches('\n').count();
        counted = start;
        (line, item)
    });
    Ok(numbered.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_surrogate_without_its_partner_is_replaced() {
        for (json, text) in [
            (r#""ok \ud83d [cut]""#, "ok \u{fffd} [cut]"),
            (r#""\ude00\ud83d\ud83d\ude00\uD83D""#, "\u{fffd}\u{fffd}😀\u{fffd}"),
            (r#""\\ud83d \u00e9\ud83d\n""#, "\\ud83d é\u{fffd}\n"),
        ] {
            let read: String = serde_json::from_slice(&mend_surrogates(json.as_bytes())).unwrap();
            assert_eq!(read, text);
        }
    }

    #[test]
    fn an_arrays_items_are_numbered_by_their_first_lines() {
        assert_eq!(records("\n[{},\n {\n}, 1]").unwrap(), [(2, "{}"), (3, "{\n}"), (4, "1")]);
        assert_eq!(records("{}\n\n 1 ").unwrap(), [(1, "{}"), (3, "1")]);
        assert_eq!(records("[{},\n{]").unwrap_err().line, 2);
    }
}
