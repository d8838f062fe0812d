use serde_json::{Value, json};
use ws_chat::{Conversation, Grammar, ResponseFormat, Tool, ToolChoice};

use crate::support::{CHATML, Model, OBAN, accepts, allowed, ask, ask_tide, tagged, tide_loop};

const THOUGHT: &str = "<|channel|>analysis<|message|>Any text, é.<|end|><|start|>assistant";
const CALL: &str = "<|channel|>commentary to=functions.tide <|constrain|>json<|message|>";
const FINAL: &str = "<|channel|>final<|message|>";

fn with_schema(schema: Value, conversation: Conversation) -> Conversation {
    let format =
        ResponseFormat::JsonSchema { name: "answer".to_owned(), description: None, schema };
    Conversation { response_format: format, ..conversation }
}

fn counted(conversation: Conversation) -> Conversation {
    let schema =
        json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]});
    with_schema(schema, conversation)
}

#[test]
fn free_text_and_optional_calls_need_no_constraint() {
    for model in [Model::with_template(CHATML), Model::harmony()] {
        assert!(model.prepare(&ask_tide()).constraint().is_none());
    }
}

#[test]
fn json_object_admits_one_object_with_little_whitespace() {
    let model = Model::with_template(CHATML);
    let conversation = Conversation { response_format: ResponseFormat::JsonObject, ..ask("?") };
    assert!(accepts(&model, &conversation, "{\n  \"a\": [1, {}]\n}"));
    for output in ["[]", "{", "{} ", "{\n\n\n}", "{\"a\": \"<|im_start|>\"}"] {
        assert!(!accepts(&model, &conversation, output), "{output}");
    }
}

#[test]
fn harmony_reasons_freely_and_answers_to_the_schema() {
    let (model, conversation) = (Model::harmony(), counted(ask("?")));
    assert!(accepts(&model, &conversation, &format!("{THOUGHT}{FINAL}{{\"n\": 4}}")));
    assert!(accepts(&model, &conversation, &format!("{FINAL}{{\"n\":4}}")));
    assert!(!accepts(&model, &conversation, &format!("{THOUGHT}{FINAL}{{\"n\": \"4\"}}")));
    assert!(!accepts(&model, &conversation, THOUGHT));
}

#[test]
fn a_schema_with_optional_tools_admits_a_call_or_the_answer() {
    let conversation = counted(ask_tide());
    for (model, call, lead) in [
        (Model::harmony(), format!("{CALL}{OBAN}"), FINAL),
        (Model::with_template(CHATML), tagged("tide", OBAN), ""),
    ] {
        assert!(accepts(&model, &conversation, &call));
        assert!(accepts(&model, &conversation, &format!("{lead}{{\"n\":4}}")));
        assert!(!accepts(&model, &conversation, &format!("{lead}Four.")));
    }
}

#[test]
fn a_forced_call_fits_its_function() {
    let (model, mut conversation) = (Model::with_template(CHATML), ask_tide());
    conversation.tools.insert(0, Tool { name: "ping".to_owned(), ..Tool::default() });
    let both = format!("{}\n{}", tagged("tide", OBAN), tagged("ping", "{}"));
    conversation.tool_choice = ToolChoice::Required;
    assert!(accepts(&model, &conversation, &both));
    assert!(!accepts(&model, &conversation, "No."));
    conversation.tool_choice = ToolChoice::Function("tide".to_owned());
    assert!(accepts(&model, &conversation, &tagged("tide", OBAN)));
    for output in [both, tagged("ping", "{}"), tagged("tide", "{}")] {
        assert!(!accepts(&model, &conversation, &output), "{output}");
    }
}

#[test]
fn a_strict_tool_binds_its_arguments_and_leaves_text_free() {
    let (model, mut conversation) = (Model::with_template(CHATML), ask_tide());
    conversation.tools[0].strict = Some(true);
    assert!(accepts(&model, &conversation, "High at six."));
    assert!(accepts(&model, &conversation, &format!("Checking.\n{}", tagged("tide", OBAN))));
    assert!(!accepts(&model, &conversation, &tagged("tide", r#"{"port":1}"#)));
}

#[test]
fn harmony_cannot_repeat_a_call_under_tool_choice_none() {
    let conversation = Conversation { tool_choice: ToolChoice::None, ..tide_loop("2.1 m") };
    assert!(accepts(&Model::harmony(), &conversation, &format!("{THOUGHT}{FINAL}2.1 m.")));
    assert!(!accepts(&Model::harmony(), &conversation, &format!("{CALL}{OBAN}")));
}

#[test]
fn truncating_restores_each_earlier_mask() {
    let model = Model::harmony();
    let conversation = Conversation { tool_choice: ToolChoice::Required, ..ask_tide() };
    let prepared = model.prepare(&conversation);
    let mut constraint = prepared.constraint().unwrap();
    let mut masks = Vec::new();
    for token in model.tokens(&format!("{THOUGHT}{CALL}{OBAN}")) {
        masks.push(allowed(constraint.as_mut(), &model));
        constraint.push(token).unwrap();
    }
    assert_eq!(allowed(constraint.as_mut(), &model), model.tokens("<|call|><|return|>"));
    for (length, mask) in masks.iter().enumerate().rev() {
        constraint.truncate(length).unwrap();
        assert_eq!(&allowed(constraint.as_mut(), &model), mask, "after {length} tokens");
    }
}

#[test]
fn a_bad_schema_is_refused_by_its_field() {
    let model = Model::with_template(CHATML);
    let huge = json!({"description": "x".repeat(300_000)});
    for schema in [json!({"type": "moose"}), json!({"$ref": "#/nowhere"}), json!(7), huge] {
        let field = model.refusal(&with_schema(schema, ask_tide()));
        assert_eq!(field, "response_format.json_schema.schema");
    }
    let mut conversation = Conversation { tool_choice: ToolChoice::Required, ..ask_tide() };
    let parameters = Some(json!({"properties": {"a": {"type": "moose"}}}));
    conversation.tools.push(Tool { name: "bad".to_owned(), parameters, ..Tool::default() });
    assert_eq!(model.refusal(&conversation), "tools[1].function.parameters");
}

#[test]
fn a_required_call_whose_arguments_could_be_a_string_is_refused() {
    for kind in [json!("string"), json!(["object", "string"])] {
        let mut conversation = Conversation { tool_choice: ToolChoice::Required, ..ask_tide() };
        conversation.tools[0].parameters = Some(json!({"type": kind}));
        assert_eq!(
            Model::with_template(CHATML).refusal(&conversation),
            "tools[0].function.parameters"
        );
    }
}

#[test]
fn a_fault_in_gbnf_is_described_in_the_clients_own_terms() {
    let deep = format!("{}\"a\"{}", "(".repeat(26), ")".repeat(26));
    for (body, expected) in [
        (r#"("a""#, "in the rule `item`: expected a closing `)`"),
        (r#""a")"#, "in the rule `item`: a `)` closes nothing"),
        (r#""a" | *"#, "in the rule `item`: expected a name, a text, a class or a group to repeat"),
        (&deep, "in the rule `item`: groups nest more than 25 deep"),
        (r#""a"{3,1}"#, "expected a count, or the least and the most, found `{3,1}`"),
        (r#""a"{x}"#, "expected a count, or the least and the most, found `{x}`"),
        (r#""a"{0}"#, "expected a count of at least 1, found `{0}`"),
        ("[0-9z-a]", "the range `z-a` runs backwards"),
        ("[^]", "expected a character between `[` and `]`"),
    ] {
        let error = Model::with_template(CHATML).format.prepare(&with_gbnf(body), &[]).err();
        assert_eq!(error.unwrap().message, expected);
    }
}

#[test]
fn gbnf_takes_each_kind_of_count_and_the_deepest_groups() {
    let body = format!(r#""a"{{2}} [b-]{{,1}} "c"{{1,}} {}"d"{}"#, "(".repeat(25), ")".repeat(25));
    let (model, conversation) = (Model::with_template(CHATML), with_gbnf(&body));
    let outputs = ["aacd", "aa-cccd", "acd", "aabbcd", "aad"];
    let expected = [true, true, false, false, false];
    assert_eq!(outputs.map(|output| accepts(&model, &conversation, output)), expected);
}

fn with_gbnf(item: &str) -> Conversation {
    let grammar = Grammar::Gbnf(format!("root ::= item\nitem ::= {item}"));
    Conversation { response_format: ResponseFormat::Grammar(grammar), ..ask("?") }
}
