"""The inspector's page, as a user drives it."""

import json

from playwright.sync_api import Locator, Page, expect

MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b>'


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
        # The browser also logs each refusal by the API, which some tests ask for.
        if message.type == "error" and not message.location["url"].startswith(f"{self.url}/v1/"):
            self.faults.append(message.text)

    def _requested(self, request):
        if not request.url.startswith(f"{self.url}/"):
            self.faults.append(f"a request to {request.url}")
        if request.method == "POST":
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

    def send(self, text: str) -> list[Locator]:
        """The turn's replies, once they have ended."""
        turn = self.page.locator(".turn").nth(self.page.locator(".turn").count())
        self.field("Message").fill(text)
        self.field("Message").press("Enter")
        expect(turn).to_be_visible()
        expect(self.page.locator("#send")).to_be_enabled()
        return turn.locator(".reply").all()


def repeated(server, request: dict) -> dict:
    """The API's own answer to a request that the page sent."""
    return server.chat(**request | {"stream": False})


def chart(reply: Locator, title: str) -> Locator:
    return reply.get_by_role("figure", name=title)


def visible_text(reply: Locator) -> str:
    return "".join(reply.locator(".token:not(.rewound, .unseen)").all_text_contents())
