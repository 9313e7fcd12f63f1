import sys
import traceback
from dataclasses import dataclass
from typing import Literal

import pytest
from model_server import Answer, model_server
from pydantic import BaseModel

import notebookflow as nf

KEY = "sk-loopback-0123456789"
GOOD = '{"mood": "good"}'


class Label(BaseModel):
    mood: Literal["good", "bad"]


class Tree(BaseModel):
    children: list["Tree"] = []


@dataclass
class Review:
    text: str


def labelling(ask, journals, texts=("fine", "great")):
    @nf.transform
    def labels(review: Review) -> Label:
        return ask(review.text, returns=Label)

    return nf.Flow("reviews", nf.source("reviews", Review, [Review(t) for t in texts]) >> labels, journals=journals)


@pytest.mark.parametrize(
    ("returns", "text", "value", "strict"),
    [
        (Label, GOOD, Label(mood="good"), True),
        (Label, f"```json\n{GOOD}\n```", Label(mood="good"), True),
        (Review, '{"text": "x"}', Review("x"), True),
        (list[int], '{"value": [1]}', [1], True),
        (Literal["a", "b"], '{"value": "b"}', "b", True),
        (dict[str, int], '{"value": {"a": 1}}', {"a": 1}, False),
        (Tree, '{"children": [{}]}', Tree(children=[Tree()]), False),
    ],
)
def test_a_reply_has_the_type_asked_for(returns, text, value, strict):
    with model_server([text]) as server:
        assert nf.ai.chat("m", server.url)("hi", returns=returns) == value
    sent = server.bodies[0]["response_format"]["json_schema"]
    assert (sent["schema"]["type"], sent["strict"]) == ("object", strict)


def test_settings_are_sent():
    with model_server(["hello"]) as server:
        assert nf.ai.chat("m", server.url, system="Be brief.", temperature=0, top_k=3)("hi") == "hello"
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
    assert server.bodies == [{"model": "m", "messages": messages, "temperature": 0, "top_k": 3}]


def test_an_invalid_reply_is_sent_back_a_bounded_number_of_times_and_a_resume_asks_again(tmp_path):
    with model_server(["no", '{"mood": "meh"}', "no", "no", GOOD]) as server:
        flow = labelling(nf.ai.chat("m", server.url), tmp_path, ["fine"])
        with pytest.raises(nf.HandlerError, match="no valid Label in 3 requests"):
            flow.run()
        assert len(server.prompts) == 3
        assert "mood: Input should be 'good' or 'bad'" in server.prompts[2]
        assert flow.resume().finish().frame("labels")["mood"].tolist() == ["good"]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (Answer("Once upon", finish_reason="length"), "cut short"),
        (Answer(None, refusal="I cannot"), "refused to answer: 'I cannot'"),
        (Answer("", finish_reason="content_filter"), "refused"),
        (Answer(None), "empty reply"),
        (Answer(status=404, raw="no such model"), "answered 404: 'no such model'"),
        (Answer(raw="<html>"), "not answer with a chat completion"),
        (Answer(raw='{"choices": []}'), "not answer with a chat completion"),
    ],
)
def test_an_unusable_answer_is_an_error_and_is_not_asked_for_again(answer, message):
    with model_server(lambda prompt: answer) as server, pytest.raises(nf.ai.ModelError, match=message):
        nf.ai.chat("m", server.url)("hi", returns=Label)
    assert len(server.prompts) == 1


def test_calls_are_recorded_with_their_attempts_and_tokens(tmp_path):
    with model_server([Answer(status=429, headers={"Retry-After": "0"}), GOOD]) as server:
        archive = labelling(nf.ai.chat("m", server.url), tmp_path, ["one two three"]).run()
    (call,) = archive.effects().to_dict("records")
    assert (call["arguments"]["prompt"], call["result"], call["attempts"]) == ("one two three", GOOD, 2)
    assert call["details"] == {"prompt_tokens": 3, "completion_tokens": 2, "requests": 1, "rejected": []}


def test_a_replay_needs_no_key_server_or_client(tmp_path, monkeypatch):
    with model_server(lambda prompt: GOOD) as server:
        archive = labelling(nf.ai.chat("m", server.url, api_key=KEY), tmp_path).run()
    monkeypatch.setitem(sys.modules, "openai", None)
    assert labelling(nf.ai.chat("m", server.url), tmp_path).verify(archive).matches


@pytest.mark.parametrize(
    ("change", "calls"), [({"api_key": KEY}, 0), ({"model": "n"}, 2), ({"system": "s"}, 2), ({"temperature": 1}, 2)]
)
def test_the_model_and_settings_are_keyed_but_not_the_address_or_key(tmp_path, change, calls):
    with model_server(lambda prompt: GOOD) as first, model_server(lambda prompt: GOOD) as second:
        archive = labelling(nf.ai.chat("m", first.url), tmp_path).run()
        changed = labelling(nf.ai.chat(**{"model": "m", "base_url": second.url} | change), tmp_path)
        changed.replay(archive, call_effects=True).finish()
    assert len(second.prompts) == calls


def test_a_key_that_the_server_echoes_is_written_nowhere(tmp_path):
    answers = [f"not JSON: {KEY}", GOOD, Answer(status=401, raw=f"Incorrect key {KEY}")]
    with model_server(answers) as server, pytest.raises(nf.HandlerError, match="401") as caught:
        labelling(nf.ai.chat("m", server.url, api_key=KEY, concurrency=1), tmp_path).run()
    assert server.headers[0]["authorization"] == f"Bearer {KEY}"
    assert KEY not in "".join(traceback.format_exception(caught.value))
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"Incorrect key" in written
    assert KEY.encode() not in written


def test_credentials_from_the_environment_go_only_to_their_own_server(monkeypatch):
    with model_server(["a"]) as home, model_server(["b"]) as other:
        monkeypatch.setenv("OPENAI_BASE_URL", home.url)
        for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
            monkeypatch.setenv(name, KEY)
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gate: {KEY}\nauthorization: Bearer {KEY}")
        assert (nf.ai.chat("m")("hi"), nf.ai.chat("m", other.url)("hi")) == ("a", "b")
    assert home.headers[0]["authorization"] == f"Bearer {KEY}"
    assert "authorization" not in other.headers[0]
    assert KEY not in str(other.headers)


@pytest.mark.parametrize("options", [{"base_url": "nowhere"}, {"stream": True}, {"reasks": -1}, {"stop": {1}}])
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(nf.WiringError):
        nf.ai.chat("m", **options)
