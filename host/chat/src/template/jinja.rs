//! A Jinja environment that behaves as the one in transformers does.

use std::fmt::Write;

use chrono::{Local, NaiveDate, NaiveTime};
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value, filters};
use serde_json::json;
use ws_tokenizer::Tokenizer;

use super::markup::unescape;
use super::pyjson::Style;
use super::pystr;

const NAME: &str = "chat";
/// Instructions for one render, so that a template cannot loop for ever.
const FUEL: u64 = 20_000_000;
const MAX_INDENT: usize = 64;

pub(super) struct Jinja(Environment<'static>);

impl Jinja {
    pub fn new(source: &str, tokenizer: &Tokenizer, date: Option<&str>) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        environment.add_filter("dictsort", dictsort);
        environment.add_filter("string", |value: Value| pystr::of(&value));
        environment.add_filter("upper", |value: Value| pystr::of(&value).to_uppercase());
        environment.set_formatter(|out, _, value| Ok(out.write_str(&pystr::of(value))?));
        // minijinja can iterate over none, and Python cannot.
        environment
            .add_test("iterable", |value: Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("raise_exception", raise_exception);
        let date = date.and_then(|date| date.parse::<NaiveDate>().ok());
        environment.add_function("strftime_now", move |format: String| strftime(date, &format));
        for (name, token) in [("bos_token", tokenizer.bos()), ("eos_token", tokenizer.eos())] {
            if let Some(token) = token {
                let text = String::from_utf8_lossy(tokenizer.bytes(token));
                environment.add_global(name, text.into_owned());
            }
        }
        // Python's Jinja reads every kind of line end in a template as `\n`.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        environment.add_template_owned(NAME, without_generation_tags(&source))?;
        Ok(Self(environment))
    }

    /// `tools` is null if there are none. `variables` is an object, whose members cannot replace
    /// the others.
    pub fn render(
        &self,
        messages: serde_json::Value,
        tools: serde_json::Value,
        variables: serde_json::Value,
        opens_reply: bool,
    ) -> Result<String, Error> {
        let mut context = variables;
        context["documents"] = context["documents"].take();
        context["add_generation_prompt"] = json!(opens_reply);
        context["messages"] = messages;
        context["tools"] = tools;
        self.0.get_template(NAME)?.render(context)
    }
}

/// transformers adds a `generation` block, which marks text for training and changes none.
fn without_generation_tags(source: &str) -> String {
    let mut source = source.to_owned();
    for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
        for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
            source = source
                .replace(&format!("{open} {tag} {close}"), &format!("{open} {plain} {close}"));
        }
    }
    source
}

fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn raise_exception(message: String) -> Result<String, Error> {
    Err(failure(message))
}

fn strftime(date: Option<NaiveDate>, format: &str) -> Result<String, Error> {
    let now = date.map_or_else(|| Local::now().naive_local(), |date| date.and_time(NaiveTime::MIN));
    let mut text = String::new();
    write!(text, "{}", now.format(format))
        .map_err(|_| failure(format!("{format:?} is not a time format")))?;
    Ok(text)
}

/// Sorts by the keys as the client wrote them, since an escape would move one such as `_id`.
fn dictsort(map: &Value, options: Kwargs) -> Result<Value, Error> {
    if map.kind() != ValueKind::Map || options.args().next().is_some() {
        return filters::dictsort(map, options);
    }
    let mut keys: Vec<Value> = map.try_iter()?.collect();
    keys.sort_by_cached_key(|key| unescape(&key.to_string()).to_lowercase());
    keys.into_iter().map(|key| Ok(Value::from(vec![key.clone(), map.get_item(&key)?]))).collect()
}

fn tojson(value: Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MAX_INDENT));
    let mut style = Style {
        indent,
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
        separators: None,
    };
    if let Some(pair) = options.get::<Option<Value>>("separators")? {
        let part = |index| pair.get_item_by_index(index).map(|part| part.to_string());
        style.separators = Some((part(0)?, part(1)?));
    }
    options.assert_all_used()?;
    Ok(style.dump(&serde_json::to_value(&value).map_err(failure)?))
}
