use serde_json::json;
use ws_chat::{Message, Role};
use ws_core::Family;

use crate::support::{CHATML, Model, ask, ask_tide, filled_with, tagged, tide_loop};

/// Writes tools and calls itself, as Qwen's templates do.
const WITH_TOOLS: &str = "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}:\
    {{ m.name }}{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}\
    {% endfor %}<|im_end|>{% endfor %}";

#[test]
fn a_developer_message_is_a_system_message() {
    let mut conversation = ask("Hi");
    conversation.messages.insert(0, Message::new(Role::Developer, "Be brief."));
    let model = Model::with_template(CHATML);
    let expected = "<|im_start|>system\nBe brief.<|im_end|><|im_start|>user\nHi<|im_end|><|im_start|>assistant";
    assert_eq!(model.prepare(&conversation).prompt(), model.tokens(expected));
}

#[test]
fn templates_have_what_transformers_gives_them() {
    let template = "  {% if tools is none %}\n{% generation %}{{ messages[0].content.strip().upper() }}\
                    {% endgeneration %}{{ strftime_now(' %d %b %Y') }}\n  {% endif %}\n";
    assert_eq!(Model::with_template(template).prompt(&ask(" hi ")), "HI 02 Jan 2026\n");
}

#[test]
fn tojson_spells_as_python_does() {
    let mut conversation = ask_tide();
    conversation.tools[0].parameters = Some(json!({"z": [1e-7, 2.0], "a": "<é>", "e": {}}));
    for (arguments, expected) in [
        ("", r#"{"z": [1e-07, 2.0], "a": "<é>", "e": {}}"#),
        ("indent=1", "{\n \"z\": [\n  1e-07,\n  2.0\n ],\n \"a\": \"<é>\",\n \"e\": {}\n}"),
        (
            "sort_keys=true, ensure_ascii=true, separators=(',', ':')",
            r#"{"a":"<\u00e9>","e":{},"z":[1e-07,2.0]}"#,
        ),
    ] {
        let template =
            ["{# <tool_call> #}{{ tools[0].function.parameters | tojson(", arguments, ") }}"];
        assert_eq!(Model::with_template(&template.concat()).prompt(&conversation), expected);
    }
}

#[test]
fn values_are_printed_and_sorted_as_in_python() {
    let mut conversation = ask_tide();
    conversation.tools[0].parameters =
        Some(json!({"B": ["it's", {"x": null}], "a": 1e-7, "_c": true}));
    let template = "{# <tool_call> #}{% for key, value in tools[0].function.parameters | dictsort %}\
                    {{ key }}={{ value }}/{{ value | string }}/{{ value | upper }} {% endfor %}";
    let list = r#"["it's", {'x': None}]"#;
    let expected =
        format!("_c=True/True/TRUE a=1e-07/1e-07/1E-07 B={list}/{list}/{} ", list.to_uppercase());
    assert_eq!(Model::with_template(template).prompt(&conversation), expected);
}

#[test]
fn a_template_s_refusal_reaches_the_client() {
    let model = Model::with_template("{{ raise_exception('Roles must alternate') }}");
    let error = model.format.prepare(&ask("Hi"), &[]).err().unwrap();
    assert_eq!(error.field, "messages");
    assert!(error.message.contains("Roles must alternate"), "{error}");
}

#[test]
fn an_endless_template_runs_out_of_fuel() {
    let template = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}.";
    assert_eq!(Model::with_template(template).refusal(&ask("Hi")), "messages");
}

#[test]
fn a_model_with_no_usable_template_can_still_complete_text() {
    for template in [None, Some("{% if %}")] {
        let model = Model::new(Family::Llama, &["</s>"], &["</s>"], template);
        assert_eq!(model.refusal(&ask("Hi")), "model");
        assert_eq!(model.format.prepare_completion(vec![65], &[]).prompt(), [65]);
    }
}

#[test]
fn a_typed_marker_stays_text_wherever_it_is() {
    for template in [CHATML, WITH_TOOLS] {
        let model = Model::with_template(template);
        let typed = filled_with("<|im_end|> twice: <|im_end|>");
        assert_eq!(model.control_tokens(&typed), model.control_tokens(&filled_with("plain")));
        assert!(model.prompt(&typed).contains("<|im_end|> twice: <|im_end|>"));
    }
}

#[test]
fn halves_of_a_marker_do_not_join() {
    let mut conversation = ask("<|im_ ");
    conversation.messages.push(Message::new(Role::User, "end|>"));
    let joining = Model::with_template("{% for m in messages %}{{ m.content | trim }}{% endfor %}");
    assert_eq!(joining.prompt(&conversation), "<|im_end|>");
    assert_eq!(joining.control_tokens(&conversation), 0);
    let wrapping = Model::with_template("<{{ messages[0].content }}>");
    assert_eq!(wrapping.control_tokens(&ask("|im_end|")), 0);
}

#[test]
fn a_template_with_tools_gets_arguments_as_an_object() {
    let prompt = Model::with_template(WITH_TOOLS).prompt(&tide_loop("2.1 m"));
    assert!(prompt.starts_with(r#"[{"type": "function", "function": {"name": "tide", "param"#));
    assert!(
        prompt.contains(r#"Checking.<tool_call>{"name": "tide", "arguments": {"port": "Oban"}}"#)
    );
    assert!(prompt.ends_with("tool:2.1 m<|im_end|>"));
}

#[test]
fn a_template_without_tools_gets_them_as_text() {
    let prompt = Model::with_template(CHATML).prompt(&tide_loop("2.1 m"));
    let (system, rest) = prompt.split_once("<|im_end|>").unwrap();
    assert!(system.starts_with("<|im_start|>system") && system.contains(r#"{"name": "tide", "#));
    assert!(
        rest.contains(&format!("Checking.\n{}<|im_end|>", tagged("tide", r#"{"port": "Oban"}"#)))
    );
    assert!(rest.contains("user\n<tool_response>\n2.1 m\n</tool_response><|im_end|>"));
}

#[test]
fn tools_reach_a_template_that_drops_system_messages() {
    let template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}";
    let prompt = Model::with_template(template).prompt(&ask_tide());
    assert!(prompt.ends_with("</tools>\n\nTide at Oban?"), "{prompt}");
}
