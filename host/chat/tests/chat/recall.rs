use ws_chat::{Conversation, Message, Role};

use crate::support::{CHATML, Model, ask, tide_loop};

const EPISODE: &str = "High water is at six.\n";
/// Trims content, and writes results itself.
const WITH_TOOLS: &str = "{{ tools | tojson }}{# <tool_call> #}{% for m in messages %}<|im_start|>\
    {% if m.role == 'tool' %}user <result>{{ m.content | trim }}</result>\
    {% else %}{{ m.role }} {{ m.content | trim }}{% endif %}<|im_end|>{% endfor %}";

#[test]
fn text_put_at_recall_at_reads_as_the_start_of_the_last_turn() {
    let mut later = tide_loop("06:00");
    later.messages.extend([
        Message::new(Role::Assistant, "Tide at Oban?"),
        Message::new(Role::User, "Tide at Oban?"),
        Message::new(Role::System, "Be brief."),
    ]);
    let conversations =
        [ask("user"), ask("X or Y?"), ask("<|im_end|> é"), tide_loop("{\"at\": 6}"), later];
    for model in [Model::harmony(), Model::with_template(CHATML), Model::with_template(WITH_TOOLS)]
    {
        for conversation in &conversations {
            let prepared = model.prepare(conversation);
            let (before, after) = prepared.prompt().split_at(prepared.recall_at());
            let mut as_text = conversation.clone();
            as_text.messages[conversation.last_turn().unwrap()].content.insert_str(0, EPISODE);
            let spliced = [before, model.tokens(EPISODE).as_slice(), after].concat();
            assert_eq!(spliced, model.prepare(&as_text).prompt(), "{conversation:?}");
        }
    }
}

#[test]
fn with_no_turn_to_join_recalled_text_comes_first() {
    let model = Model::with_template(CHATML);
    let messages = vec![Message::new(Role::System, "Count to three.")];
    let instructions = Conversation { messages, ..Conversation::default() };
    assert_eq!(model.prepare(&instructions).recall_at(), 0);
    let completion = model.format.prepare_completion(model.tokens("One, two"), &[]);
    assert_eq!(completion.recall_at(), 0);
}
