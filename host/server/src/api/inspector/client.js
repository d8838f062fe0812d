// The server's API. Paths are relative, so the page also works under a proxy's prefix.

/** How long a listing may take. A reply, a search or a write can rightly take longer, so none has a limit. */
const PATIENCE_MS = 8000;
/** A stream has a line at least every 15 seconds, so a longer silence is a fault. */
const SILENCE_MS = 20000;

let apiKey = "";

export function useKey(key) {
  apiKey = key;
}

export const hasKey = () => apiKey !== "";

/** An error with the `code` and `param` of an API error. The codes that are not the server's begin `page_`. */
const failure = ({ message = "", code, param }) => Object.assign(new Error(message), { code, param });

/** A handler that replaces the browser's own error, whose words differ by browser and name no remedy. */
const failWith = (code) => (error) => {
  throw failure({ code: error.name === "TimeoutError" ? "page_timeout" : code });
};

function request(method, path, signal, body) {
  // `fetch` throws on a header that is not Latin-1. No server has such a key, so sending none gets the same answer.
  const headers = /^[ -~]+$/.test(apiKey) ? { Authorization: `Bearer ${apiKey}` } : {};
  if (body) headers["Content-Type"] = "application/json";
  const options = { method, headers, signal, body: JSON.stringify(body), cache: "no-store" };
  return fetch(path, options).catch(failWith("page_unreachable"));
}

const bodyOf = (response) => response.json().catch(failWith("page_foreign"));

/** The response if it is a success, and otherwise the server's error. */
async function accepted(response) {
  if (response.ok) return response;
  const error = (await bodyOf(response))?.error;
  throw failure(error?.message ? error : { code: "page_foreign" });
}

const read = (path) => request("GET", path, AbortSignal.timeout(PATIENCE_MS));

export const get = (path) => read(path).then(accepted).then(bodyOf);

export const send = (method, path, body) => request(method, path, undefined, body).then(accepted).then(bodyOf);

/** The server's state, which has a body whatever its status. */
export const health = () => read("health").then(bodyOf);

/** The chunks of a streamed chat completion. `onSilence` is told when the server falls silent, and when that ends. */
export async function* chat(body, signal, onSilence) {
  const watched = (waiting) => {
    const timer = setTimeout(onSilence, SILENCE_MS, true);
    return waiting.finally(() => {
      clearTimeout(timer);
      onSilence(false);
    });
  };
  const response = await watched(request("POST", "v1/chat/completions", signal, { ...body, stream: true }).then(accepted));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { done, value } = await watched(reader.read()).catch(failWith("page_cut_off"));
    if (done) throw failure({ code: "page_cut_off" });
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw failure(chunk.error);
      yield chunk;
    }
  }
}
