use std::sync::LazyLock;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use ws_chat::Prepared;
use ws_core::Token;

use crate::support::{CHATML, GEMMA_MARKERS, HARMONY_MARKERS, Model, ask, ask_tide, read, reply};

static CHAT: LazyLock<Model> = LazyLock::new(|| Model::with_template(CHATML));
static GEMMA: LazyLock<Model> = LazyLock::new(Model::gemma);
static HARMONY: LazyLock<Model> = LazyLock::new(Model::harmony);

const HEADER_WORDS: &[&str] = &[
    "assistant",
    "analysis",
    "commentary",
    "final",
    " to=",
    "functions.",
    "tide",
    "json",
    " ",
    "é",
    "{}",
];
const CALL_PIECES: &[&str] = &[
    "<tool_call>",
    "</tool_call>",
    "{",
    "}",
    "[",
    "\"name\":",
    "\"arguments\":",
    "\"f\"",
    "\"",
    "\\",
    ",",
    "<",
    " ",
    "é",
];
const GEMMA_PIECES: &[&str] =
    &["<|tool_call>call:f{", "{", "}", "[", "]", ":", ",", "a", "1", "None", " ", "\n", "\\", "é"];
/// With the characters that escapes are made of.
const MARKUP_PIECES: &[&str] = &[
    "<|im_end|>",
    "<",
    "|im_end|>",
    " ",
    "\u{fdd0}\u{fdd0}\u{fdd0}\u{fdd0}\u{fdd3}\u{fddc}",
    "\u{fdd0}",
];

fn joined(pieces: &[&'static str], most: usize) -> impl Strategy<Value = String> + use<> {
    vec(select(pieces.to_vec()), 0..=most).prop_map(|chosen| chosen.concat())
}

fn completion(stops: &[String]) -> Prepared {
    CHAT.format.prepare_completion(vec![65], stops)
}

fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

#[test]
fn a_limit_spoils_only_the_character_that_it_cuts() {
    let (text, prepared) = ("🦀鰯🦀鰯", completion(&[]));
    let tokens = CHAT.tokens(text);
    for length in 1..=12 {
        let expected = String::from_utf8_lossy(&text.as_bytes()[..length]);
        assert_eq!(read(&prepared, &tokens[..length]).content, expected);
    }
}

#[test]
fn a_rewind_counts_the_tokens_that_ignore_eos_skips() {
    for (count, text) in [(0, "123"), (2, "12")] {
        let mut parser = completion(&[]).output_parser(true);
        for token in CHAT.tokens("1<|im_end|>23<|im_end|>") {
            parser.push(token);
        }
        parser.rewind(count);
        assert_eq!(parser.finish().1.text, text);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn streamed_bytes_equal_the_lossy_whole(
        bytes in vec(select(b"a\x80\x90\xa0\xbf\xc3\xe0\xed\xf0\xf4\xff".to_vec()), 0..24),
    ) {
        let tokens: Vec<Token> = bytes.iter().map(|&byte| Token::from(byte)).collect();
        let expected = String::from_utf8_lossy(&bytes).into_owned();
        prop_assert_eq!(read(&completion(&[]), &tokens).content, expected);
    }

    #[test]
    fn text_ends_before_the_first_stop_string_to_be_completed(
        text in joined(&["a", "b", "鰯"], 20),
        stops in vec(joined(&["a", "b", "鰯"], 4), 0..4),
    ) {
        let matches = stops.iter().filter(|stop| !stop.is_empty()).filter_map(|stop| {
            text.find(stop.as_str()).map(|start| (start + stop.len(), start))
        });
        let first = matches.min();
        let (prepared, tokens) = (completion(&stops), CHAT.tokens(&text));
        let expected = text[..first.map_or(text.len(), |(_, start)| start)].to_owned();
        prop_assert_eq!(read(&prepared, &tokens).content, expected);
        let mut parser = prepared.output_parser(false);
        let last = tokens.iter().position(|&token| parser.push(token).stopped);
        prop_assert_eq!(last, first.map(|(end, _)| end - 1));
    }

    #[test]
    fn no_harmony_marker_leaks_from_any_reply(
        output in joined(&[&HARMONY_MARKERS[..], HEADER_WORDS].concat(), 40),
    ) {
        let shown = format!("{:?}", HARMONY.reply(&ask_tide(), &output));
        prop_assert!(!shown.contains("<|"), "{}", shown);
    }

    #[test]
    fn a_well_formed_harmony_reply_keeps_its_text(
        reasoning in joined(HEADER_WORDS, 60),
        content in joined(HEADER_WORDS, 60),
    ) {
        let output = [
            "<|channel|>analysis<|message|>", reasoning.as_str(), "<|end|><|start|>assistant",
            "<|channel|>final<|message|>", content.as_str(), "<|return|>",
        ];
        prop_assert_eq!(HARMONY.reply(&ask("?"), &output.concat()), reply(&reasoning, &content, &[]));
    }

    #[test]
    fn any_call_of_gemmas_is_a_json_object_and_no_marker_leaks(
        output in joined(&[&GEMMA_MARKERS[1..], GEMMA_PIECES].concat(), 40),
    ) {
        let parsed = GEMMA.reply(&ask_tide(), &format!("<|tool_call>call:f{{{output}<turn|>"));
        let shown = format!("{parsed:?}");
        prop_assert!(!parsed.calls.is_empty() && !shown.contains('|'), "{}", shown);
        for call in parsed.calls {
            let arguments = serde_json::from_str::<serde_json::Value>(&call.arguments);
            prop_assert!(arguments.is_ok_and(|it| it.is_object()), "{}", shown);
        }
    }

    #[test]
    fn a_rewound_parser_equals_one_that_read_less(output in joined(CALL_PIECES, 30), cut in 0usize..200) {
        let (prepared, tokens) = (CHAT.prepare(&ask_tide()), CHAT.tokens(&output));
        let mut parser = prepared.output_parser(false);
        for &token in &tokens {
            parser.push(token);
        }
        parser.rewind(tokens.len().saturating_sub(cut));
        let expected = ws_core::policy::Message::from(read(&prepared, &tokens[..cut.min(tokens.len())]));
        prop_assert_eq!(parser.finish().1, expected);
    }

    #[test]
    fn any_user_text_reaches_the_prompt_as_that_text(text in joined(MARKUP_PIECES, 10)) {
        let mut expected = CHAT.tokens("<|im_start|>user\n");
        expected.extend(text.bytes().map(Token::from));
        expected.extend(CHAT.tokens("<|im_end|><|im_start|>assistant"));
        prop_assert_eq!(CHAT.prepare(&ask(&text)).prompt().to_vec(), expected);
    }
}
