//! A schema for a string, as a terminal for its text with no quotes or escapes.

use llguidance::regex_to_lark;
use serde_json::Value;

use super::shape::{lengths, times};
use crate::grammar::schema::anchors;

const DATE: &str =
    "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)";
const CLOCK: &str = "([01][0-9]|2[0-3]):[0-5][0-9]";
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const LABEL: &str = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
const URI_CHARACTER: &str = "([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})";

/// The body of a terminal.
pub(super) fn text(schema: &Value) -> Option<String> {
    let (least, most) = lengths(schema, ["minLength", "maxLength"])?;
    let mut conditions = Vec::new();
    if let Some(pattern) = schema.get("pattern") {
        conditions.push(search(pattern.as_str()?)?);
    }
    if let Some(name) = schema.get("format") {
        conditions.push(regex(&of_format(name.as_str()?)?));
    }
    if conditions.is_empty() || (least, most) != (0, None) {
        conditions.push(format!("/(?s:.{})/", times(least, most)));
    }
    Some(conditions.join(" & "))
}

/// The texts that hold a match. None if the pattern has an anchor inside it.
fn search(pattern: &str) -> Option<String> {
    let (at_start, inner, at_end) = anchors(pattern);
    let (mut characters, mut in_class) = (inner.chars(), false);
    while let Some(character) = characters.next() {
        match character {
            '\\' if matches!(characters.next()?, 'A' | 'z' | 'b' | 'B') => return None,
            '[' | ']' => in_class = character == '[',
            '^' | '$' if !in_class => return None,
            _ => {}
        }
    }
    let [before, after] = [at_start, at_end].map(|is_bound| if is_bound { "" } else { "TEXT" });
    Some(format!("{before} {} {after}", regex(inner)))
}

/// In a schema, `\d` and `\w` are ASCII. The group keeps an empty pattern from being a comment.
fn regex(pattern: &str) -> String {
    format!("/(?:{})/", regex_to_lark(pattern, "dw"))
}

fn of_format(name: &str) -> Option<String> {
    let time = format!(r"{CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{CLOCK})");
    let host = format!(r"{LABEL}(\.{LABEL})*");
    Some(match name {
        "date" => DATE.to_owned(),
        "time" => time,
        "date-time" => format!("{DATE}T{time}"),
        "uuid" => "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".to_owned(),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "hostname" => host,
        "email" => format!(r"[\w%+'-]+(\.[\w%+'-]+)*@{host}"),
        "uri" => {
            let authority = format!("//({host}(:[0-9]+)?)?([/?]{URI_CHARACTER}*)?");
            let path = format!(r"/?\w{URI_CHARACTER}*");
            format!("[a-zA-Z][a-zA-Z0-9+.-]*:({authority}|{path})(#{URI_CHARACTER}*)?")
        }
        _ => return None,
    })
}
