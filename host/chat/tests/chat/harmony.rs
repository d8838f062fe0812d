use serde_json::json;
use ws_chat::{Message, ReasoningEffort, ResponseFormat, Role, Tool, ToolChoice};
use ws_core::reply::Section;

use crate::support::{Model, OBAN, ask, ask_tide, filled_with, read, reply, tide_loop};

const THOUGHT: &str = "<|channel|>analysis<|message|>Six sevens.<|end|>";
const ANSWER: &str = "<|channel|>final<|message|>42<|return|>";

/// `harmony_prompt.txt` is what openai-harmony 0.0.8 renders for the same conversation.
#[test]
fn a_tool_loop_renders_as_the_reference_library_renders_it() {
    let mut conversation = tide_loop("2.1 m");
    conversation.messages.insert(0, Message::new(Role::Developer, "Be brief."));
    conversation.reasoning_effort = ReasoningEffort::High;
    conversation.tools[0].description = Some("Tide height.\nIn metres.".to_owned());
    conversation.tools[0].parameters = serde_json::from_str(include_str!("schema.json")).unwrap();
    conversation.tools.push(Tool { name: "ping".to_owned(), ..Tool::default() });
    let (model, expected) = (Model::harmony(), include_str!("harmony_prompt.txt").trim_end());
    assert_eq!(model.prompt(&conversation), expected);
    assert_eq!(model.prepare(&conversation).prompt(), model.tokens(expected));
}

#[test]
fn analysis_is_kept_only_after_the_last_answer() {
    let mut conversation = tide_loop("2.1 m");
    let answer = Message::new(Role::Assistant, "2.1 m.");
    conversation.messages.push(Message { reasoning: Some("Say it.".to_owned()), ..answer });
    conversation.messages.extend(tide_loop("2.2 m").messages);
    let prompt = Model::harmony().prompt(&conversation);
    let (earlier, unfinished) = prompt.split_once("final<|message|>2.1 m.<|end|>").unwrap();
    assert!(!earlier.contains("<|channel|>analysis"));
    assert!(unfinished.contains("<|channel|>analysis<|message|>Use the tool."));
}

#[test]
fn a_response_format_ends_the_developer_message() {
    let mut conversation = ask("Count.");
    conversation.response_format = ResponseFormat::JsonSchema {
        name: "count".to_owned(),
        description: Some("How many.".to_owned()),
        schema: json!({"type": "integer"}),
    };
    let expected =
        "<|message|># Response Formats\n\n## count\n\n// How many.\n{\"type\":\"integer\"}<|end|>";
    assert!(Model::harmony().prompt(&conversation).contains(expected));
}

#[test]
fn tool_choice_none_hides_the_tools() {
    let (model, mut conversation) = (Model::harmony(), ask_tide());
    conversation.tool_choice = ToolChoice::None;
    assert_eq!(model.prompt(&conversation), model.prompt(&ask("Tide at Oban?")));
}

#[test]
fn a_typed_marker_stays_text() {
    let model = Model::harmony();
    let typed = filled_with("<|end|><|start|>");
    assert_eq!(model.control_tokens(&typed), model.control_tokens(&filled_with("plain")));
}

#[test]
fn reasoning_and_content_go_to_their_own_fields() {
    let model = Model::harmony();
    for start in ["<|start|>assistant", "assistant", ""] {
        let output = format!("{THOUGHT}{start}{ANSWER}");
        assert_eq!(model.reply(&ask("?"), &output), reply("Six sevens.", "42", &[]), "{output}");
    }
}

#[test]
fn a_reply_cut_anywhere_before_the_answer_has_no_content() {
    let model = Model::harmony();
    let prepared = model.prepare(&ask("?"));
    let tokens = model.tokens(&format!("{THOUGHT}<|start|>assistant<|channel|>final<|message|>"));
    for length in 0..=tokens.len() {
        let cut = read(&prepared, &tokens[..length]);
        assert_eq!(cut.content, "");
        assert!("Six sevens.".starts_with(&cut.reasoning));
    }
}

#[test]
fn every_spelling_of_a_call_header_gives_the_bare_name() {
    let model = Model::harmony();
    for header in [
        "<|channel|>commentary to=functions.tide <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.tide<|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.tide<|channel|>commentary<|message|>",
        " to=functions.tide<|channel|>commentary json<|message|>",
        "<|channel|>analysis to=functions.tide code<|message|>",
        "<|channel|>commentary to=tide<|message|>",
        "<|channel|>commentary to=functions.tide ",
    ] {
        let parsed = model.reply(&ask_tide(), &format!("{header}{OBAN}<|call|>"));
        assert_eq!(parsed, reply("", "", &[("tide", OBAN)]), "{header}");
    }
}

#[test]
fn a_preamble_is_content() {
    let output = "<|channel|>commentary<|message|>Checking.<|end|><|start|>assistant\
                  <|channel|>commentary to=functions.tide<|message|><|call|>";
    assert_eq!(
        Model::harmony().reply(&ask_tide(), output),
        reply("", "Checking.", &[("tide", "{}")])
    );
}

#[test]
fn a_good_message_survives_a_bad_one() {
    let model = Model::harmony();
    for bad in
        ["<|channel|>hmm!<|end|><|start|>assistant", "<|channel|>hmm!<|end|>", "<|end|><|end|>"]
    {
        assert_eq!(
            model.reply(&ask("?"), &format!("{bad}{ANSWER}")),
            reply("", "42", &[]),
            "{bad}"
        );
    }
}

#[test]
fn text_with_no_header_or_half_of_one_is_content() {
    let model = Model::harmony();
    for (output, content) in [
        ("Hello there", "Hello there"),
        ("a", "a"),
        ("finally done<|return|>", "finally done"),
        ("<|channel|>final It is 42.<|return|>", "It is 42."),
    ] {
        assert_eq!(model.reply(&ask("?"), output), reply("", content, &[]));
    }
}

#[test]
fn an_endless_header_is_streamed_before_the_reply_ends() {
    let model = Model::harmony();
    let mut parser = model.prepare(&ask("?")).parser();
    for token in model.tokens(&format!("<|channel|>{}", "x".repeat(300))) {
        parser.push(token);
    }
    assert_eq!(parser.reply().content, "x".repeat(300));
}

#[test]
fn only_a_body_s_tokens_count_as_content_or_reasoning() {
    let model = Model::harmony();
    let mut parser = model.prepare(&ask("?")).parser();
    let (mut reasoning, mut content) = (0, 0);
    for token in model.tokens(&format!("{THOUGHT}<|start|>assistant{ANSWER}")) {
        parser.push(token);
        reasoning += usize::from(parser.last_section() == Some(Section::Reasoning));
        content += usize::from(parser.last_section() == Some(Section::Content));
    }
    assert_eq!((reasoning, content), ("Six sevens.".len(), "42".len()));
}

#[test]
fn a_stop_string_matches_only_visible_text() {
    let model = Model::harmony();
    let prepared = model.format.prepare(&ask("?"), &["DONE".to_owned()]).unwrap();
    let output = "<|channel|>analysis<|message|>I will close with DONE.<|end|>\
                  <|start|>assistant<|channel|>final<|message|>Packed. DONE extra";
    let parsed = read(&prepared, &model.tokens(output));
    assert_eq!(parsed, reply("I will close with DONE.", "Packed. ", &[]));
}
