use ws_chat::{Conversation, ResponseFormat, ToolChoice};
use ws_core::Family;
use ws_core::reply::Delta;

use crate::support::{CHATML, Model, OBAN, ask, ask_tide, reply, tagged, tide_loop};

#[test]
fn calls_are_taken_out_of_the_text_whether_or_not_their_tags_are_control_tokens() {
    let nested = r#"{"a": ["}\"</tool_call", {"b": 1}]}"#;
    let output =
        format!("Checking.\n{}\n{}\n<|im_end|>", tagged("tide", OBAN), tagged("f", nested));
    let specials = ["<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"];
    for specials in [&specials[..2], &specials[..]] {
        let model = Model::new(Family::Qwen2, specials, &["<|im_end|>"], Some(CHATML));
        let expected = reply("", "Checking.", &[("tide", OBAN), ("f", nested)]);
        assert_eq!(model.reply(&ask_tide(), &output), expected);
    }
}

#[test]
fn arguments_stream_before_the_call_is_complete() {
    let model = Model::with_template(CHATML);
    let mut parser = model.prepare(&ask_tide()).parser();
    let tokens = model.tokens(r#"<tool_call>{"name": "tide", "arguments": {""#);
    let deltas: Vec<Delta> = tokens.into_iter().flat_map(|token| parser.push(token)).collect();
    let arguments = |text: &str| Delta::CallArguments { index: 0, text: text.to_owned() };
    let start = Delta::CallStart { index: 0, name: "tide".to_owned() };
    assert_eq!(deltas, [start, arguments("{"), arguments("\"")]);
}

#[test]
fn loosely_written_calls_are_understood() {
    let model = Model::with_template(CHATML);
    for (body, arguments) in [
        (r#"{"arguments": {"port":"Oban"}, "name": "tide"}</tool_call>"#, OBAN),
        (r#"{"name": "tide", "arguments": "{\"port\":\"Oban\"}"}</tool_call>"#, OBAN),
        (r#"{"name": "tide", "parameters": {"port":"Oban"}}"#, OBAN),
        (r#"{"name": "tide", "arguments": {"port":"Oban"}</tool_call>"#, OBAN),
        (r#"{"name": "tide"}</tool_call>"#, "{}"),
    ] {
        let parsed = model.reply(&ask_tide(), &format!("<tool_call>{body}<|im_end|>"));
        assert_eq!(parsed, reply("", "", &[("tide", arguments)]), "{body}");
    }
}

#[test]
fn what_only_looks_like_a_call_stays_content() {
    let model = Model::with_template(CHATML);
    for text in
        ["1 <<tool 2 \n", "Use <tool_call> tags.", "<tool_call>{\"a\": 1}</tool_call>", "<tool_"]
    {
        assert_eq!(model.reply(&ask_tide(), &format!("{text}<|im_end|>")), reply("", text, &[]));
    }
    let call = tagged("tide", OBAN);
    assert_eq!(model.reply(&ask("No tools."), &call), reply("", &call, &[]));
}

#[test]
fn a_tag_inside_a_json_answer_is_content() {
    let conversation = Conversation { response_format: ResponseFormat::JsonObject, ..ask_tide() };
    let answer = r#"{"a": "<tool_call>{", "name": "tide"}"#;
    assert_eq!(Model::with_template(CHATML).reply(&conversation, answer), reply("", answer, &[]));
}

#[test]
fn a_second_call_ends_the_turn_unless_calls_may_be_parallel() {
    let model = Model::with_template(CHATML);
    let conversation = Conversation { parallel_tool_calls: false, ..ask_tide() };
    let mut parser = model.prepare(&conversation).output_parser(false);
    let tokens = model.tokens(&tagged("tide", OBAN).repeat(2));
    assert!(tokens.into_iter().any(|token| parser.push(token).stopped));
    assert_eq!(parser.finish().1.calls, [("tide".into(), OBAN.into())]);
}

#[test]
fn a_refusal_names_the_field() {
    let model = Model::with_template(CHATML);
    assert_eq!(model.refusal(&Conversation::default()), "messages");
    let required = Conversation { tool_choice: ToolChoice::Required, ..ask("?") };
    assert_eq!(model.refusal(&required), "tool_choice");
    let unknown =
        Conversation { tool_choice: ToolChoice::Function("moon".to_owned()), ..ask_tide() };
    assert_eq!(model.refusal(&unknown), "tool_choice");

    let mut conversation = tide_loop("2.1 m");
    conversation.tools[0].name = "<|im_end|>".to_owned();
    assert_eq!(model.refusal(&conversation), "tools[0].function.name");
    conversation.messages[2].tool_call_id = Some("c2".to_owned());
    assert_eq!(model.refusal(&conversation), "messages[2].tool_call_id");
}

#[test]
fn guests_see_a_result_with_the_call_that_it_answers() {
    let messages = tide_loop("2.1 m").engine_messages();
    assert_eq!(messages[2].role, "tool");
    assert_eq!(messages[2].calls, [("tide".into(), OBAN.into())]);
}

#[test]
fn a_reply_goes_on_if_its_stop_token_is_ignored() {
    let parsed = Model::with_template(CHATML).reply(&ask("?"), "One.<|im_end|> Two.");
    assert_eq!(parsed, reply("", "One. Two.", &[]));
}
