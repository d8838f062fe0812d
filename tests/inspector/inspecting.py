"""The inspector's page, as a user drives it."""

import json

from playwright.sync_api import Locator, Page, Route, expect

from support.server import eventually

MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b>'

CHAT = "**/v1/chat/completions"
PHONE = {"width": 390, "height": 720}
DESKTOP = {"width": 1280, "height": 900}

# Playwright can only answer a request whole, so a stream that a test writes bit by bit stands in for `fetch`.
SCRIPTED_STREAMS = """() => {
    const real = window.fetch;
    window.scripted = { streams: [], end: () => (window.fetch = real) };
    window.fetch = async (path, options) => {
        if (options.method !== "POST") return real(path, options);
        const start = (stream) => {
            scripted.streams.push(stream);
            options.signal.addEventListener("abort", () => stream.error(options.signal.reason));
        };
        return new Response(new ReadableStream({ start }).pipeThrough(new TextEncoderStream()));
    };
}"""


class Inspector:
    def __init__(self, page: Page, url: str):
        self.page, self.url = page, url
        self.faults: list[str] = []
        # The body of each generation request that the page sent.
        self.sent: list[dict] = []
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("console", self._logged)
        page.on("request", self._requested)
        page.goto(url)
        self.field("Max tokens").fill("12")

    def _logged(self, message):
        # The browser also logs each failed request to the API, which some tests ask for.
        api = (f"{self.url}/v1/", f"{self.url}/health")
        if message.type == "error" and not message.location["url"].startswith(api):
            self.faults.append(message.text)

    def _requested(self, request):
        if not request.url.startswith(f"{self.url}/"):
            self.faults.append(f"a request to {request.url}")
        if request.url == f"{self.url}/v1/chat/completions":
            self.sent.append(request.post_data_json)

    def field(self, label: str) -> Locator:
        return self.page.get_by_label(label, exact=True)

    def picker(self, label: str) -> Locator:
        return self.page.get_by_role("combobox", name=label, exact=True)

    def press(self, button: str):
        self.page.get_by_role("button", name=button, exact=True).click()

    def pick(self, label: str, name: str, **options):
        self.picker(label).select_option(name)
        if options:
            self.field(f"{label} options").fill(json.dumps(options))

    def browse(self, namespace: str):
        self.field("Namespace").fill(namespace)
        self.field("Namespace").press("Enter")

    def episode(self, text: str) -> Locator:
        return self.page.locator("#episodes li").filter(has_text=text)

    def search(self, query: str) -> Locator:
        """The passages found, which may not have come yet."""
        self.field("Query").fill(query)
        self.field("Query").press("Enter")
        return self.page.locator("#found li")

    def use_key(self, key: str):
        self.field("API key").fill(key)
        self.press("Use key")

    def hold(self, pattern) -> list[Route]:
        """Leaves these requests unanswered, and gives the list that they join."""
        held = []
        self.page.route(pattern, lambda route: held.append(route))
        return held

    def await_held(self, held: list[Route], count: int):
        # Playwright hands over requests only while it is being called.
        eventually(lambda: self.settle() or len(held) >= count, "the page to send a request")

    def release(self, held: list[Route]):
        """Lets the first held request through, and waits until the page has had its answer."""
        self.await_held(held, 1)
        route = held[0]
        with self.page.expect_request_finished(lambda request: request == route.request):
            route.continue_()
        self.settle()

    def script_streams(self):
        """From now on a reply says only what `stream` gives it."""
        self.page.evaluate(SCRIPTED_STREAMS)

    def stream(self, text: str, reply: int = -1):
        event = f"data: {json.dumps({'choices': [{'delta': {'content': text}}]})}\n\n"
        self.page.evaluate("([reply, event]) => scripted.streams.at(reply).enqueue(event)", [reply, event])
        expect(self.page.locator(".turn").last).to_contain_text(text.split()[-1])
        self.settle()

    def settle(self):
        """Waits until the page has drawn what it has been given."""
        self.page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def begin(self, text: str) -> Locator:
        """The turn, whose replies may not have ended."""
        turn = self.page.locator(".turn").nth(self.page.locator(".turn").count())
        self.field("Message").fill(text)
        self.field("Message").press("Enter")
        expect(turn).to_be_visible()
        return turn

    def send(self, text: str) -> list[Locator]:
        """The turn's replies, once they have ended."""
        turn = self.begin(text)
        expect(self.page.locator("#send")).to_be_enabled()
        return turn.locator(".reply").all()


def repeated(server, request: dict) -> dict:
    """The API's own answer to a request that the page sent."""
    return server.chat(**request | {"stream": False})


def chart(reply: Locator, title: str) -> Locator:
    return reply.get_by_role("figure", name=title)


def visible_text(reply: Locator) -> str:
    return "".join(reply.locator(".token:not(.rewound, .unseen)").all_text_contents())
