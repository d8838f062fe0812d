// The server's API. Paths are relative, so the page also works under a proxy's prefix.

let apiKey = "";

export function useKey(key) {
  apiKey = key;
}

/** The response, or an error with the server's message and `status`. */
async function send(method, path, body, signal) {
  const headers = apiKey ? { Authorization: `Bearer ${apiKey}` } : {};
  if (body) headers["Content-Type"] = "application/json";
  const options = { method, headers, signal, body: JSON.stringify(body), cache: "no-store" };
  const response = await fetch(path, options);
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  const message = refusal?.error?.message ?? `the server answered ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const get = async (path) => (await send("GET", path)).json();

export const remove = async (path) => (await send("DELETE", path)).json();

/** The server's state, which has a body whatever its status. */
export const health = async () => (await fetch("health", { cache: "no-store" })).json();

/** The chunks of a streamed chat completion. */
export async function* chat(request, signal) {
  const response = await send("POST", "v1/chat/completions", { ...request, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { done, value } = await reader.read();
    if (done) throw new Error("the connection closed before the reply ended");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
