//! Gemma 4's and Qwen3-Coder's calls, whose arguments are not JSON.

use serde_json::{Value, json};
use ws_chat::{Conversation, ResponseFormat, ToolChoice};
use ws_core::Family;
use ws_core::reply::Delta;

use crate::support::{Model, accepts, ask_tide, read, reply, tagged};

const OBAN: &str = r#"{"port": "Oban"}"#;

fn xml() -> Model {
    Model::with_template("{# tools <tool_call> <function= <parameter= #}{{ messages[0].content }}")
}

/// Writes Gemma's quote marker as `'`, and its call's markers as `(` and `)`.
fn marked(text: &str) -> String {
    text.replace('\'', "<|\"|>").replace('(', "<|tool_call>call:").replace(')', "<tool_call|>")
}

fn gemma_call(arguments: &str) -> String {
    marked(&format!("(tide{arguments})"))
}

fn xml_call(values: &[(&str, &str)]) -> String {
    let element = |(key, text): &(&str, &str)| format!("<parameter={key}>\n{text}\n</parameter>\n");
    let body = values.iter().map(element).collect::<Vec<_>>().concat();
    format!("<tool_call>\n<function=tide>\n{body}</function>\n</tool_call>")
}

fn requiring(parameters: Value) -> Conversation {
    let mut conversation = Conversation { tool_choice: ToolChoice::Required, ..ask_tide() };
    conversation.tools[0].parameters = Some(parameters);
    conversation
}

/// A call is required, whose one argument `a` has this schema.
fn requiring_value(schema: &Value) -> Conversation {
    let tree = json!({"type": "array", "items": {"$ref": "#/$defs/tree"}});
    let definitions = json!({"digit": {"enum": ["1", "2"]}, "tree": tree});
    requiring(json!({"properties": {"a": schema}, "required": ["a"], "$defs": definitions}))
}

/// The arguments that the client gets, if the grammar allows this call.
fn enforced(model: &Model, conversation: &Conversation, call: &str) -> Option<Value> {
    accepts(model, conversation, call)
        .then(|| serde_json::from_str(&model.reply(conversation, call).calls[0].arguments).unwrap())
}

#[test]
fn gemmas_arguments_become_json() {
    for (written, json) in [
        ("{}", "{}"),
        ("{a:'x, \"y\"}\n\\',b:[1,-2.5e3,[]]}", r#"{"a": "x, \"y\"}\n\\", "b": [1, -2.5e3, []]}"#),
        ("{a b:{c:true,'d:e':None},f:''}", r#"{"a b": {"c": true, "d:e": null}, "f": ""}"#),
        (r#"{ "a" : "x\"y" , b: 06:40 }"#, r#"{"a": "x\"y", "b": "06:40"}"#),
        ("{a:'x' b:,c,}", r#"{"a": "x", "b": null}"#),
        ("{a:[{b:'x", r#"{"a": [{"b": "x"}]}"#),
    ] {
        let parsed = Model::gemma().reply(&ask_tide(), &gemma_call(written));
        assert_eq!(parsed, reply("", "", &[("tide", json)]), "{written}");
    }
}

#[test]
fn gemmas_strings_stream_before_they_end() {
    let model = Model::gemma();
    let mut parser = model.prepare(&ask_tide()).parser();
    let tokens = model.tokens(&marked("(tide{port:'O"));
    let last = tokens.into_iter().flat_map(|token| parser.push(token)).last();
    assert_eq!(last, Some(Delta::CallArguments { index: 0, text: "O".to_owned() }));
}

#[test]
fn gemmas_markers_are_text_when_they_are_spelt() {
    let (model, spelt) = (Model::gemma(), marked("(tide{port:'Oban'})"));
    let text = model.tokenizer.encode(&spelt).unwrap();
    let tokens =
        [&text[..], &model.tokens(&marked("(tide{a:'")), &text, &model.tokens(&marked("'})"))];
    let parsed = read(&model.prepare(&ask_tide()), &tokens.concat());
    let arguments = format!(r#"{{"a": {}}}"#, json!(spelt));
    assert_eq!(parsed, reply("", &spelt, &[("tide", &arguments)]));
}

#[test]
fn gemmas_channel_is_reasoning_wherever_it_opens() {
    let call = gemma_call("{port:'Oban'}");
    for (output, expected) in [
        ("<|channel>thought\nHm.\n<channel|>Six.", reply("Hm.", "Six.", &[])),
        ("<|channel>though not<channel|>Six.", reply("though not", "Six.", &[])),
        ("Six.<|channel>thought\n<channel|>", reply("", "Six.", &[])),
        ("<|channel>thou", reply("", "", &[])),
        (&format!("<|channel>thought\nHm.{call}"), reply("Hm.", "", &[("tide", OBAN)])),
    ] {
        assert_eq!(Model::gemma().reply(&ask_tide(), output), expected, "{output}");
    }
}

#[test]
fn a_prompt_may_open_gemmas_channel() {
    let markers = ["<turn|>", "<|channel>", "<channel|>"];
    let template = "{# <channel|> #}<|channel>thought\n";
    let model = Model::new(Family::Llama, &markers, &markers[..1], Some(template));
    assert_eq!(model.reply(&ask_tide(), "Hm.<channel|>Six."), reply("Hm.", "Six.", &[]));
}

#[test]
fn enforced_values_fit_their_schemas_in_both_formats() {
    let text = json!({"type": "string"});
    let stop =
        json!({"properties": {"at": text}, "required": ["at"], "additionalProperties": false});
    // A schema, a value that fits, its spellings in XML and for Gemma, and those of one that does not.
    let cases = [
        (
            json!({"type": "string", "minLength": 1, "maxLength": 100_000}),
            json!("x"),
            ["x", "'x'"],
            ["", "''"],
        ),
        (json!({"type": "array", "maxItems": 1}), json!([1]), ["[1]", "[1]"], ["[1, 2]", "[1,2]"]),
        (text.clone(), json!("1\n\"é</b>"), ["1\n\"é</b>", "'1\n\"é</b>'"], ["</parameter>", "1"]),
        (json!({"type": "string", "maxLength": 2}), json!(""), ["", "''"], ["abc", "'abc'"]),
        (
            json!({"type": "string", "pattern": "^a/\\d"}),
            json!("a/1x"),
            ["a/1x", "'a/1x'"],
            ["xa/1", "'xa/1'"],
        ),
        (
            json!({"type": "string", "format": "date"}),
            json!("2026-01-31"),
            ["2026-01-31", "'2026-01-31'"],
            ["2026-02-30", "'2026-02-30'"],
        ),
        (json!({"$ref": "#/$defs/digit"}), json!("2"), ["2", "'2'"], ["3", "2"]),
        (json!({"type": "integer", "maximum": 12}), json!(12), ["12", "12"], ["13", "13"]),
        (json!({"type": "number"}), json!(-0.5), ["-0.5", "-0.5"], ["1.", "1."]),
        (json!({"type": "boolean"}), json!(true), ["True", "true"], ["1", "1"]),
        (json!({"type": ["string", "null"]}), json!(null), ["None", "null"], [" null", "1"]),
        (
            json!({"type": ["string", "null"]}),
            json!("null\nor 1"),
            ["null\nor 1", "'null\nor 1'"],
            ["None ", "[]"],
        ),
        (
            json!({"anyOf": [text, {"type": "array", "items": text}]}),
            json!(["x"]),
            [r#"["x"]"#, "['x']"],
            ["[x]", "[1]"],
        ),
        (
            json!({"type": "array", "items": text, "minItems": 2}),
            json!(["</parameter>", ""]),
            [r#"["</parameter>", ""]"#, "['</parameter>','']"],
            [r#"["x"]"#, "['x']"],
        ),
        (
            json!({"type": "object", "properties": {"b": stop}}),
            json!({"b": {"at": "x"}, "c": [1]}),
            [r#"{"b": {"at": "x"}, "c": [1]}"#, "{b:{at:'x'},c:[1]}"],
            [r#"{"b": {}}"#, "{b:{}}"],
        ),
        (
            json!({"$ref": "#/$defs/tree"}),
            json!([[], [[]]]),
            ["[[], [[]]]", "[[],[[]]]"],
            ["[[1]]", "[[1]]"],
        ),
    ];
    for (schema, value, fitting, other) in cases {
        let conversation = requiring_value(&schema);
        let calls = |[xml, gemma]: [&str; 2]| {
            [xml_call(&[("a", xml)]), gemma_call(&format!("{{a:{gemma}}}"))]
        };
        for ((model, fitting), other) in
            [xml(), Model::gemma()].iter().zip(calls(fitting)).zip(calls(other))
        {
            assert_eq!(
                enforced(model, &conversation, &fitting),
                Some(json!({"a": value})),
                "{fitting}"
            );
            assert_eq!(enforced(model, &conversation, &other), None, "{other}");
        }
    }
}

#[test]
fn required_parameters_come_once_and_in_the_order_that_the_prompt_lists_them() {
    let one = json!({"const": 1});
    let conversation =
        requiring(json!({"properties": {"c": one, "B": one, "a": one}, "required": ["B"]}));
    for (keys, in_xml, in_gemma) in [
        ("B", true, true),
        ("cBa", true, false),
        ("aBc", false, true),
        ("aB", false, true),
        ("", false, false),
        ("a", false, false),
        ("BB", false, false),
        ("Bz", false, false),
    ] {
        let keys: Vec<String> = keys.chars().map(String::from).collect();
        let values: Vec<_> = keys.iter().map(|key| (key.as_str(), "1")).collect();
        assert_eq!(accepts(&xml(), &conversation, &xml_call(&values)), in_xml, "{keys:?}");
        let members: Vec<_> = keys.iter().map(|key| format!("{key}:1")).collect();
        let call = gemma_call(&format!("{{{}}}", members.join(",")));
        assert_eq!(accepts(&Model::gemma(), &conversation, &call), in_gemma, "{keys:?}");
    }
}

#[test]
fn each_tool_choice_is_enforced_in_the_models_own_format() {
    for (model, call, wrong, between) in [
        (xml(), xml_call(&[("port", "Oban")]), xml_call(&[]), "\n"),
        (Model::gemma(), gemma_call("{port:'Oban'}"), gemma_call("{}"), ""),
    ] {
        let outputs = [
            &call,
            &format!("{call}{between}{call}"),
            &format!("Well.{call}"),
            "No.",
            "{}",
            &wrong,
        ];
        let mut strict = ask_tide();
        strict.tools[0].strict = Some(true);
        let choosing = |tool_choice| Conversation { tool_choice, ..ask_tide() };
        let formatted = Conversation { response_format: ResponseFormat::JsonObject, ..ask_tide() };
        for (conversation, expected) in [
            (choosing(ToolChoice::Required), [true, true, false, false, false, false]),
            (
                choosing(ToolChoice::Function("tide".into())),
                [true, false, false, false, false, false],
            ),
            (strict, [true, true, true, true, true, false]),
            (formatted, [true, true, false, false, true, false]),
        ] {
            assert_eq!(outputs.map(|output| accepts(&model, &conversation, output)), expected);
        }
    }
}

#[test]
fn a_schema_beyond_the_models_own_format_is_enforced_in_json() {
    let both = json!({"type": "string", "allOf": [{"minLength": 1}, {"maxLength": 1}]});
    let conversation = requiring_value(&both);
    for model in [xml(), Model::gemma()] {
        assert!(model.prompt(&conversation).contains("as JSON between <tool_call>"));
        assert!(enforced(&model, &conversation, &tagged("tide", r#"{"a": "x"}"#)).is_some());
        assert!(enforced(&model, &conversation, &tagged("tide", r#"{"a": "xx"}"#)).is_none());
    }
}

#[test]
fn a_bad_schema_is_refused_in_the_same_words_in_every_format() {
    let unique = json!({"type": "array", "uniqueItems": true});
    for schema in
        [json!({"type": "moose"}), json!({"pattern": "(?=a)"}), json!({"$ref": "#/no"}), unique]
    {
        let mut conversation = requiring_value(&schema);
        conversation.tools[0].strict = Some(true);
        let models = [Model::with_template("{{ messages }}"), xml(), Model::gemma()];
        let [json, xml, gemma] =
            models.map(|model| model.format.prepare(&conversation, &[]).err().unwrap());
        assert_eq!(json.field, "tools[0].function.parameters");
        assert_eq!((&xml, &gemma), (&json, &json));
    }
}

#[test]
fn a_trial_compiles_gemmas_grammar_without_the_model() {
    let schemas = Model::gemma().format.schemas(&requiring_value(&json!({}))).unwrap().unwrap();
    assert!(schemas.trial().is_ok());
}
