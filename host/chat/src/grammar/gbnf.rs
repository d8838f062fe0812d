//! Rewrites llama.cpp's GBNF as llguidance's Lark.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

const ROOT: &str = "root";
/// Lark's parser takes few more.
const MAX_DEPTH: usize = 25;

enum Item {
    Name(String),
    /// `::=`.
    Defines,
    Literal(String),
    /// `(`, `)` or `|`.
    Mark(char),
    /// How often the item before it comes, which Lark writes alike.
    Repeat(String),
    /// Any one of some characters, already in Lark.
    Class(String),
}

/// Whether a line defines GBNF's first rule.
pub(super) fn has_root(rules: &str) -> bool {
    let after = rules.split(['\n', '\r']).filter_map(|line| line.trim_start().strip_prefix(ROOT));
    after.map(str::trim_start).any(|rest| rest.starts_with("::="))
}

/// The character that a backslash introduces.
fn escaped(text: &mut Peekable<Chars<'_>>) -> Result<char, String> {
    let digits = match text.next().ok_or("expected a character after a backslash")? {
        'n' => return Ok('\n'),
        'r' => return Ok('\r'),
        't' => return Ok('\t'),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        other if other.is_alphanumeric() => return Err(format!("GBNF has no escape `\\{other}`")),
        other => return Ok(other),
    };
    let code: String = text.take(digits).collect();
    let character = u32::from_str_radix(&code, 16).ok().and_then(char::from_u32);
    character.ok_or_else(|| format!("expected {digits} hexadecimal digits, found `{code}`"))
}

/// The characters up to `end`, each with whether it was escaped.
fn until(text: &mut Peekable<Chars<'_>>, end: char) -> Result<Vec<(char, bool)>, String> {
    let mut found = Vec::new();
    loop {
        match text.next().ok_or_else(|| format!("expected a closing `{end}`"))? {
            '\\' => found.push((escaped(text)?, true)),
            next if next == end => return Ok(found),
            next => found.push((next, false)),
        }
    }
}

fn class(members: &[(char, bool)]) -> String {
    let first = usize::from(members.first() == Some(&('^', false)));
    let spell = |(index, &member): (usize, &(char, bool))| match member {
        ('^', false) if index == 0 => "^".to_owned(),
        ('-', false) if index > first && index + 1 < members.len() => "-".to_owned(),
        (character, _) => format!("\\x{{{:x}}}", u32::from(character)),
    };
    format!("/[{}]/", members.iter().enumerate().map(spell).collect::<String>())
}

/// What stood in square brackets, as a class.
fn checked_class(members: &[(char, bool)]) -> Result<String, String> {
    let mut rest = members.strip_prefix(&[('^', false)]).unwrap_or(members);
    if rest.is_empty() {
        return Err("expected a character between `[` and `]`".into());
    }
    while let [(low, _), after @ ..] = rest {
        rest = match after {
            [('-', false), (high, _), ..] if high < low => {
                let (low, high) = (low.escape_debug(), high.escape_debug());
                return Err(format!("the range `{low}-{high}` runs backwards"));
            }
            [('-', false), _, after @ ..] => after,
            _ => after,
        };
    }
    Ok(class(members))
}

/// What stood in braces, as a repetition.
fn checked_counts(counts: &str) -> Result<String, String> {
    let (least, most) = counts.split_once(',').unwrap_or((counts, counts));
    let count = |text: &str, absent: i32| if text.is_empty() { Ok(absent) } else { text.parse() };
    match (count(least, 0), count(most, i32::MAX)) {
        (_, Ok(0)) => Err(format!("expected a count of at least 1, found `{{{counts}}}`")),
        (Ok(least), Ok(most)) if !counts.is_empty() && (0..=most).contains(&least) => {
            Ok(format!("{{{least},{most}}}"))
        }
        _ => Err(format!("expected a count, or the least and the most, found `{{{counts}}}`")),
    }
}

/// Finds the faults that the compiler would describe in terms of the rewritten rules.
fn check_body(body: &[Item]) -> Result<(), String> {
    let (mut depth, mut can_repeat) = (0_usize, false);
    for item in body {
        match item {
            Item::Mark('(') if depth == MAX_DEPTH => {
                return Err(format!("groups nest more than {MAX_DEPTH} deep"));
            }
            Item::Mark('(') => depth += 1,
            Item::Mark(')') => depth = depth.checked_sub(1).ok_or("a `)` closes nothing")?,
            Item::Repeat(_) if !can_repeat => {
                return Err("expected a name, a text, a class or a group to repeat".into());
            }
            _ => {}
        }
        can_repeat = !matches!(item, Item::Mark('(' | '|') | Item::Repeat(_));
    }
    if depth == 0 { Ok(()) } else { Err("expected a closing `)`".into()) }
}

fn items(rules: &str) -> Result<Vec<Item>, String> {
    let is_name = |next: &char| next.is_ascii_alphanumeric() || matches!(next, '-' | '_');
    let plain = |found: Vec<(char, bool)>| found.into_iter().map(|it| it.0).collect::<String>();
    let (mut text, mut items) = (rules.chars().peekable(), Vec::new());
    while let Some(next) = text.next() {
        items.push(match next {
            _ if next.is_whitespace() => continue,
            '#' => {
                text.find(|next| matches!(next, '\n' | '\r'));
                continue;
            }
            ':' if text.by_ref().take(2).eq(":=".chars()) => Item::Defines,
            '"' => Item::Literal(plain(until(&mut text, '"')?)),
            '[' => Item::Class(checked_class(&until(&mut text, ']')?)?),
            '{' => Item::Repeat(checked_counts(&plain(until(&mut text, '}')?).replace(' ', ""))?),
            '.' => Item::Class("/(?s:.)/".into()),
            '(' | ')' | '|' => Item::Mark(next),
            '*' | '+' | '?' => Item::Repeat(next.into()),
            _ if is_name(&next) => {
                let rest = std::iter::from_fn(|| text.next_if(is_name));
                Item::Name(std::iter::once(next).chain(rest).collect())
            }
            _ => return Err(format!("expected GBNF, found `{next}`")),
        });
    }
    Ok(items)
}

/// Whether each rule is regular: none of the rules that it leads to is recursive.
fn regular(uses: &[Vec<usize>]) -> Vec<bool> {
    let mut waiting: Vec<usize> = uses.iter().map(Vec::len).collect();
    let mut users = vec![Vec::new(); uses.len()];
    for (user, used) in uses.iter().enumerate() {
        used.iter().for_each(|&rule| users[rule].push(user));
    }
    let mut ready: Vec<usize> = (0..uses.len()).filter(|&rule| waiting[rule] == 0).collect();
    while let Some(rule) = ready.pop() {
        for &user in &users[rule] {
            waiting[user] -= 1;
            ready.extend((waiting[user] == 0).then_some(user));
        }
    }
    waiting.into_iter().map(|count| count == 0).collect()
}

/// A regular grammar becomes one terminal, which is matched far faster. In any other each character
/// is a terminal, because the lexer takes the longest match and never goes back.
pub(super) fn to_lark(rules: &str) -> Result<String, String> {
    let items = items(rules)?;
    let (mut bodies, mut indexes, mut rest) = (Vec::new(), HashMap::new(), &items[..]);
    while !rest.is_empty() {
        let [Item::Name(name), Item::Defines, after @ ..] = rest else {
            return Err("expected a rule's name and `::=`".into());
        };
        let next = after.iter().position(|item| matches!(item, Item::Defines));
        let body;
        (body, rest) = after.split_at(next.map_or(after.len(), |at| at.saturating_sub(1)));
        if indexes.insert(name.as_str(), bodies.len()).is_some() {
            return Err(format!("two rules are named `{name}`"));
        }
        check_body(body).map_err(|cause| format!("in the rule `{name}`: {cause}"))?;
        bodies.push(body);
    }
    let find = |name: &str| indexes.get(name).copied().ok_or(format!("no rule is named `{name}`"));
    let used_by = |body: &&[Item]| -> Result<Vec<usize>, String> {
        let names = body.iter().filter_map(|item| match item {
            Item::Name(name) => Some(find(name)),
            _ => None,
        });
        names.collect()
    };
    let is_regular = regular(&bodies.iter().map(used_by).collect::<Result<Vec<_>, _>>()?);
    let root = find(ROOT)?;
    let name = |rule: usize| {
        format!("{}{rule}", if is_regular[root] && is_regular[rule] { "R" } else { "r" })
    };
    let mut lark = format!("start: {}\n", name(root));
    for (rule, body) in bodies.iter().enumerate() {
        lark += &format!("{}:", name(rule));
        for item in *body {
            lark.push(' ');
            match item {
                Item::Name(used) => lark += &name(find(used)?),
                Item::Literal(text) if text.is_empty() => lark += "\"\"",
                Item::Literal(text) => {
                    let characters = text.chars().map(|character| class(&[(character, true)]));
                    lark += &format!("({})", characters.collect::<Vec<_>>().join(" "));
                }
                Item::Mark(mark) => lark.push(*mark),
                Item::Repeat(text) | Item::Class(text) => lark += text,
                Item::Defines => {}
            }
        }
        lark.push('\n');
    }
    Ok(lark)
}
