// Asks the server at the given base URL on each route, streamed and not, and prints the texts as JSON.
import OpenAI from "openai";

const client = new OpenAI({ baseURL: process.argv[2], apiKey: "unused", maxRetries: 0 });
const tool = JSON.parse(process.argv[3]);
const greedy = { model: (await client.models.list()).data[0].id, temperature: 0 };
const question = "What is the capital of France?";

async function joined(stream, textOf) {
  let text = "";
  for await (const event of await stream) text += textOf(event) ?? "";
  return text;
}

const chat = { ...greedy, messages: [{ role: "user", content: question }], max_tokens: 20 };
const completion = { ...greedy, prompt: "Paris, Paris, Paris, Paris, Paris,", max_tokens: 4 };
const response = { ...greedy, input: question, max_output_tokens: 20 };
const calling = { ...chat, tools: [tool], tool_choice: "required", parallel_tool_calls: false, max_tokens: 60 };

const results = {
  chat: [
    (await client.chat.completions.create(chat)).choices[0].message.content,
    await client.chat.completions.stream(chat).finalContent(),
  ],
  completions: [
    (await client.completions.create(completion)).choices[0].text,
    await joined(client.completions.create({ ...completion, stream: true }), (chunk) => chunk.choices[0].text),
  ],
  responses: [
    (await client.responses.create(response)).output_text,
    await joined(client.responses.stream(response), (event) =>
      event.type === "response.output_text.delta" ? event.delta : "",
    ),
  ],
  call: await client.chat.completions.stream(calling).finalMessage(),
  refused: await client.chat.completions.create({ ...chat, top_p: -3 }).catch((error) => [error.status, error.param]),
};
console.log(JSON.stringify(results));
