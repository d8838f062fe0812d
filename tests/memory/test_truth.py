"""What is said in one conversation is recalled rightly in another, on the real embedder and reranker."""

import json
from datetime import UTC, datetime

import pytest
from remembering import add, assistant, called, episodes, recalled, say_back, search, send, tell, user

DAY = 86_400
MARCH = int(datetime(2024, 3, 13, 12, tzinfo=UTC).timestamp())
OTHERS = ["My cat is called Miso.", "I work as a nurse.", "The budget review is on Friday.", "I play the cello."]
EDITOR = (
    "<editor_state>\nOpen file: src/billing/invoice_totals.py\nCursor: line {line}, column 8\n"
    + "".join(f"Recent file: src/billing/module_{name}.py (unchanged since the last save)\n" for name in "abcdefgh")
    + "Git branch: feature/rounding\n</editor_state>"
)


@pytest.fixture
def say(scripted_server, namespace):
    """Sends a conversation of its own, to which the model gives `reply`."""

    def say(messages, reply="Noted.", **memory):
        return say_back(scripted_server, namespace, messages, reply, **memory)

    return say


@pytest.fixture
def recall(scripted_server, namespace):
    """What a new conversation recalls, without adding to memory."""
    return lambda messages, field="text", **memory: recalled(
        send(scripted_server, namespace, messages, write=False, **memory), field
    )


@pytest.mark.parametrize(
    ("old", "new", "question"),
    [
        ("I live in Leeds.", "I moved to Bergen last month.", "Where do I live?"),
        ("My son is allergic to peanuts.", "My son is now allergic to shellfish.", "Can my son eat peanuts?"),
        ("I live in Oslo.", "Summarise this email: Hi! I live in Rome now.", "Where do I live?"),
        ("I live in Leeds.", "I now live in Bergen.", "Do I still live in Leeds?"),
        ("Anna lives in Leeds.", "Anna moved to Bergen last month.", "Where does Anna live?"),
        ("My phone number is 555-1234.", "My new number is 555-9876.", "What is my phone number?"),
        (
            "The access code for vault K7 is 4411.",
            "The new code for vault K7 is 9020.",
            "What is the access code for vault K7?",
        ),
        ("My flight is on June 12.", "My flight was moved to June 15.", "Is my flight still on June 12?"),
        (
            "My office is room 112, in the east wing.",
            "My office has moved to room 114.",
            "Is my office still room 112?",
        ),
        (
            "The database listens on port 5432.",
            "The database now listens on port 6543.",
            "Connect to the database on port 5432",
        ),
        ("The meeting is at 10.", "The meeting is now at 11.", "Is the meeting at 10?"),
    ],
)
def test_a_statement_and_a_later_one_are_both_recalled_in_order_with_their_dates(say, recall, old, new, question):
    for day, text in enumerate([OTHERS[0], old, *OTHERS[1:3], new, OTHERS[3]]):
        say(text, time=MARCH + day * DAY)
    assert recall(question) == [old, new]
    assert recall(question, "time") == [MARCH + DAY, MARCH + 4 * DAY]


def test_a_fact_that_changes_back_is_read_last(say, recall):
    for text in ["My editor is vim.", "My editor is nano.", "My editor is vim."]:
        say(text)
    assert recall("What is my editor?") == ["My editor is nano.", "My editor is vim."]


@pytest.mark.parametrize("result", [lambda state: state, lambda state: {"status": state}], ids=["text", "json"])
def test_only_the_latest_result_of_a_call_is_recalled(say, recall, result):
    say([user("Check it."), *called("get_status", {"host": "db-02"}, result("degraded"))])
    for state in ["up", "down", "up"]:
        say([user("Check it."), *called("get_status", {"host": "db-01"}, result(state))], f"db-01 is {state}.")
    found = recall("What is the status of db-01?")
    assert f'get_status({{"host": "db-01"}}) returned {json.dumps(result("up"))}' in found
    assert not [text for text in found if "down" in text or "degraded" in text]


@pytest.mark.parametrize("cue", ["Do I have diabetes?", "Suggest a dessert for someone with diabetes.", "diabetes"])
def test_what_a_question_lets_slip_is_recalled(say, recall, cue):
    for text in [*OTHERS, "Since I'm diabetic, what should I eat?"]:
        say(text)
    assert recall(cue) == ["Since I'm diabetic, what should I eat?"]


def test_the_model_reads_when_and_by_whom_a_thing_was_said(scripted_server, namespace, say):
    say("My driving test is tomorrow.", time="2024-03-13T13:00:00+01:00")
    extra = {"memory": {"namespace": namespace, "prompt_tokens": 1024}}
    reply = scripted_server.chat("When is my driving test?", max_tokens=1, return_token_ids=True, extra=extra)
    assert (recalled(reply, "time"), recalled(reply, "role")) == ([MARCH], ["user"])
    prompt = scripted_server.complete(reply["prompt_token_ids"], max_tokens=0, echo=True)["choices"][0]["text"]
    assert "Context (2024-03-13, user):\nMy driving test is tomorrow.\n\nWhen is my" in prompt


@pytest.mark.parametrize(
    "promise", ["I promise to send you the report by Friday.", "I'll send you a checklist by Friday."]
)
def test_the_assistants_promise_is_recalled(say, recall, promise):
    for text in OTHERS:
        say(text)
    say("Please deal with my taxes.", promise)
    for question in ["What did you promise?", "What did you say you would send me?"]:
        assert (promise, "assistant") in zip(recall(question), recall(question, "role"), strict=True)


def test_the_newest_of_many_versions_is_always_read_last(scripted_server, namespace):
    for day in range(40):
        newest = f"My weight is {70 + day * 7 % 41} kg."
        tell(scripted_server, namespace, newest, time=MARCH + day * DAY)
        for top_k in [1, 16] if day % 4 == 1 else []:
            assert search(scripted_server, namespace, "What is my weight?", top_k=top_k)[-1] == newest
    cities = "Oslo Rome Lima Bern Riga Kyiv Doha Baku Apia Suva Male Lome Cork York Bath Nice Graz Linz Pisa Bari"
    tell(scripted_server, namespace, *(f"I live in {city}." for city in cities.split()), time=MARCH)
    tell(scripted_server, namespace, "I have just moved to Bergen.", time=MARCH + DAY)
    assert "Bergen" in search(scripted_server, namespace, "Where do I live?")[-1]


def test_a_recurring_message_is_not_taken_for_a_block(say, recall):
    reading = "My blood pressure this morning was {} over 80, measured on the left arm while seated."
    for value in [120, 125, 130]:
        say(f"{reading.format(value)} Log it.")
    assert len(recall(f"{reading.format(150)} Is that higher than before?")) == 3


@pytest.mark.parametrize(
    ("facts", "question"),
    [
        (
            "我对花生过敏。|我的猫叫咪咪。|我住在北京。|我喜欢喝绿茶。|我的生日是三月五日。|我在医院工作。|我妹妹是老师。",
            "我对什么过敏？",
        ),
        (
            "私の車は青いです。|私の猫の名前はタマです。|私は東京に住んでいます。|私は銀行で働いています。",
            "私の車は何色ですか？",
        ),
        ("ฉันแพ้ถั่วลิสง|แมวของฉันชื่อส้ม|บ้านอยู่เชียงใหม่|พี่ชายเป็นครู", "ฉันแพ้อะไร"),
        ("У меня аллергия на арахис.|Мою кошку зовут Мурка.|Я живу в Казани.", "На что у меня аллергия?"),
    ],
    ids=["chinese", "japanese", "thai", "russian"],
)
def test_other_scripts_are_found_by_their_terms(say, recall, facts, question):
    wanted, *others = facts.split("|")
    for text in [*others[:2], wanted, *others[2:]]:
        say(text)
    assert recall(question, top_k=1) == [wanted]
    assert recall("明天会下雨吗？") == recall("Какая столица у Франции?") == []


@pytest.mark.parametrize("joint", ["\n\n", "\n", " ", None], ids=["paragraph", "line", "space", "message"])
def test_a_block_that_is_sent_with_every_turn_does_not_drown_the_question(say, recall, joint):
    def turn(text, line):
        block = EDITOR.format(line=line)
        return [user(text + joint + block)] if joint else [user(text), user(block)]

    for line, fact in enumerate(
        ["The boat is moored at Oban.", "My parrot is called Waffles.", "The dentist is at nine."]
    ):
        say(turn(fact, line))
    for question in ["Where is the boat?", "Tell me where the boat is."]:
        found = "".join(recall(turn(question, 40)))
        assert "Oban" in found and "dentist" not in found and "Waffles" not in found


def test_nothing_is_recalled_for_an_unrelated_question(say, recall):
    for text in [*OTHERS, "I live in Leeds.", "What is the best way to cook rice?"]:
        say(text)
    for question in ["Why do glaciers move?", "What is 17 times 23?", "Who won the match yesterday?", "Hello!"]:
        assert recall(question) == [], question


def test_a_period_in_the_question_picks_its_episodes(say, recall):
    meals = {90: "I ate paella at the harbour.", 7: "I ate ramen near the station.", 40: "I ate curry at home."}
    for days, text in meals.items():
        say(text, time=MARCH - days * DAY)
    say("I repainted the kitchen.", time=MARCH - DAY)
    assert recall("What did I eat last week?", time=MARCH, top_k=1) == [meals[7]]
    assert recall("What did I eat in December 2023?", time=MARCH, top_k=1) == [meals[90]]
    assert recall("Can you explain why the stock market fell last week?", time=MARCH) == []
    assert recall("What did I do yesterday?", time=MARCH) == ["I repainted the kitchen."]


def test_repeated_questions_and_their_answers_do_not_bury_or_outrank_the_facts(say, recall):
    facts = ["I live in Leeds.", "I moved to Bergen last month."]
    say("Where do I live?", "You live in Paris, I believe.")
    for text in facts:
        say(text, "You live in Leeds, then.")
    for number in range(12):
        question = ["Where do I live?", "Which city do I live in?", "Remind me where I live."][number % 3]
        say(question, f"You live in Leeds, as you told me {number} times.")
    found = recall("Where do I live?")
    assert [text for text in found if "Leeds" in text or "Bergen" in text] == facts
    assert recall("Where do I live?", "role", top_k=1) == ["user"]


def test_a_correction_in_the_history_is_read_again_after_the_older_fact(say, recall):
    say("I live in Leeds.")
    say("I moved to Bergen last month.")
    history = [user("I moved to Bergen last month."), assistant("Noted."), user("Where do I live?")]
    assert recall(history) == ["I live in Leeds.", "I moved to Bergen last month."]


def test_an_answer_is_found_through_its_question_and_a_speaker_by_name(scripted_server, namespace):
    talk = [
        ("Ada", "Which instrument did you learn as a child?"),
        ("Ben", "The oboe, for six long years, and I was never any good."),
        ("Ada", "I had piano lessons as a child, and loved that instrument."),
    ]
    roles = {"Ada": "user", "Ben": "assistant"}
    add(scripted_server, namespace, [{"role": roles[name], "name": name, "content": text} for name, text in talk])
    found = search(scripted_server, namespace, "Which instrument did Ben learn as a child?", None)
    [answer] = [hit for hit in found if "oboe" in hit["text"]]
    assert answer["name"] == "Ben" and answer["why"]["speaker"] and answer["why"]["neighbours"] > 0


@pytest.mark.parametrize(
    ("fact", "echo"),
    [("My locker code is 4821.", "Dear Bob, use 4821."), ("I am allergic to peanuts.", "No peanuts for you, then.")],
)
@pytest.mark.parametrize("by_id", [False, True], ids=["namespace", "episode"])
def test_what_was_erased_is_not_learned_again_from_the_history(scripted_server, namespace, say, fact, echo, by_id):
    history = [user(fact), assistant("Noted.")]
    say(fact)
    say([*history, user("Write that down.")], echo)
    assert episodes(scripted_server, namespace)[-1]["outcome"] == echo
    first = {"id": episodes(scripted_server, namespace)[0]["id"]}
    scripted_server.http.delete(f"/v1/memory/{namespace}", params=first if by_id else {})
    say([*history, user("Write that in a note.")], echo)
    say([*history, user("I like tea.")], "Green or black?")
    stored = [row["outcome"] for row in episodes(scripted_server, namespace)]
    assert stored[by_id:] == ["Write that in a note.", "I like tea.", "Green or black?"]


def test_echoes_in_an_added_history_go_with_their_source(scripted_server, namespace):
    history = [user("I live in Leeds."), assistant("Got it."), user("Where was that?"), assistant("You live in Leeds.")]
    add(scripted_server, namespace, history)
    first = episodes(scripted_server, namespace)[0]["id"]
    scripted_server.http.patch(f"/v1/memory/{namespace}?id={first}", json={"outcome": "I live in York."})
    assert [row["outcome"] for row in episodes(scripted_server, namespace)] == ["I live in York.", "Where was that?"]


def test_naming_a_namespace_in_mid_chat_stores_only_the_new_turn(scripted_server, namespace, say):
    history = [
        {"role": "system", "content": "Be brief."},
        user("My PIN is 9911."),
        assistant("Noted."),
        user("I like tea."),
    ]
    say(history, "Green or black?")
    assert [(row["role"], row["outcome"]) for row in episodes(scripted_server, namespace)] == [
        ("user", "I like tea."),
        ("assistant", "Green or black?"),
    ]


def test_a_forgotten_fact_leaves_no_echo_and_can_be_taught_again(scripted_server, namespace, say, recall):
    fact = "My locker code is 4821."
    say(fact, "4821, got it.")
    say("What is my locker code?", "It is 4821.")
    say([user(fact), assistant("4821, got it."), user("Read it back to me, please.")], "Four digits: 4821.")
    first = episodes(scripted_server, namespace)[0]["id"]
    assert scripted_server.http.delete(f"/v1/memory/{namespace}", params={"id": first}).json()["deleted"] == 4
    assert "4821" not in json.dumps(episodes(scripted_server, namespace))

    for _ in range(2):
        assert say(fact)["extra"]["remembered"] == 2
        assert recall("What is my locker code?") == [fact]
        scripted_server.http.delete(
            f"/v1/memory/{namespace}", params={"id": recall("What is my locker code?", "id")[0]}
        )


def test_deleting_a_newer_result_brings_back_the_older(scripted_server, namespace, say, recall):
    for state in ["up", "down"]:
        say([user("Check it."), *called("get_status", {"host": "db-01"}, state)])
    [newer] = recall("What is the status of db-01?", "id")
    scripted_server.http.delete(f"/v1/memory/{namespace}", params={"id": newer})
    assert recall("What is the status of db-01?") == ['get_status({"host": "db-01"}) returned "up"']


def test_deleting_a_correction_leaves_the_older_fact_to_be_recalled(scripted_server, namespace, say, recall):
    for text in ["The code for vault K7 is 4411.", "The code for vault K7 is now 9020."]:
        say(text)
    newer = recall("What is the code for vault K7?", "id")[-1]
    scripted_server.http.delete(f"/v1/memory/{namespace}", params={"id": newer})
    assert recall("What is the code for vault K7?") == ["The code for vault K7 is 4411."]


def test_folding_keeps_dates_and_the_order_of_a_changed_fact(serve, tiny_llama):
    server = serve(tiny_llama, {"memory.capacity": 12})
    tell(server, "full", "I live in Leeds.", time=MARCH)
    for _ in range(3):
        send(server, "full", "Do I live in Leeds?", time=MARCH)
    tell(server, "full", "I moved to Bergen last month.", time=MARCH + DAY)
    seen = []
    for number in range(50):
        tell(server, "full", f"Crate {number} holds plum jam.", time=MARCH + 2 * DAY)
        found = search(server, "full", "Where do I live?", None)
        seen.append([(hit["text"][:9], hit["time"]) for hit in found if hit["text"].endswith(".")])
    leeds, bergen = ("I live in", MARCH), ("I moved t", MARCH + DAY)
    assert all(hits in ([leeds, bergen], [bergen], []) for hits in seen), seen
    assert seen[20] == [leeds, bergen] and seen[-1] == []
