//! A tool call's round trip. The call is forced, so that a weak model makes one too.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use ws_chat::{Conversation, Message, Role, Tool, ToolCall, ToolChoice};

use super::report::{Verdict, quoted};
use super::runner::{Runner, conversation};

const NAME: &str = "get_temperature";
const CALL_ID: &str = "call00001";
const CITIES: [&str; 2] = ["Lisbon", "Oslo"];
const DEGREES: &str = "23.75";

fn tool() -> Tool {
    let parameters = json!({
        "type": "object",
        "properties": {"city": {"type": "string", "description": "The city.", "enum": CITIES}},
        "required": ["city"],
        "additionalProperties": false,
    });
    Tool {
        name: NAME.into(),
        description: Some("Gives the temperature in a city.".into()),
        parameters: Some(parameters),
        ..Tool::default()
    }
}

pub fn check(device: &Runner) -> Result<Verdict> {
    let text_of = |chat: &Conversation| -> Result<String> {
        Ok(device.runtime.tokenizer.decode(&device.prompt(chat)?))
    };
    let question = Message::new(Role::User, "What is the temperature in Lisbon?");
    let mut chat = conversation(vec![question]);
    chat.tools = vec![tool()];
    chat.tool_choice = ToolChoice::Function(NAME.into());
    let before = text_of(&chat)?;
    ensure!(before.contains(NAME), "the prompt lacks the tool");

    let (reply, has_ended) = device.reply(&chat)?;
    if !has_ended {
        return Ok(Verdict::Unsure("the model ran out of tokens before its call ended".into()));
    }
    let [call] = reply.calls.as_slice() else {
        bail!(
            "expected one forced call, found {} and {}",
            reply.calls.len(),
            quoted(&reply.content)
        );
    };
    let arguments: Value = serde_json::from_str(&call.arguments).unwrap_or_default();
    let city = CITIES.into_iter().find(|&city| arguments == json!({"city": city}));
    let Some(city) = city.filter(|_| call.name == NAME) else {
        bail!("the forced call breaks its schema: {} with {}", call.name, quoted(&call.arguments));
    };

    let mut made = Message::new(Role::Assistant, reply.content.as_str());
    made.reasoning = (!reply.reasoning.is_empty()).then(|| reply.reasoning.clone());
    made.tool_calls = vec![ToolCall { id: CALL_ID.into(), ..call.clone() }];
    let mut result = Message::new(Role::Tool, format!("It is {DEGREES} degrees."));
    result.tool_call_id = Some(CALL_ID.into());
    chat.messages.extend([made, result]);
    chat.tool_choice = ToolChoice::Auto;
    let after = text_of(&chat)?;
    let has_call = after.matches(city).count() > before.matches(city).count();
    ensure!(has_call, "the next prompt lacks the call");
    ensure!(after.contains(DEGREES), "the next prompt lacks the call's result");

    let (reply, _) = device.reply(&chat)?;
    let answer = quoted(&reply.content);
    Ok(if reply.content.contains(DEGREES) {
        Verdict::Passed(format!("the model called for {city}, then answered {answer}"))
    } else {
        Verdict::Unsure(format!("the call and its result are in the prompt, but it said {answer}"))
    })
}
