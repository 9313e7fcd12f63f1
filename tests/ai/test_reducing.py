import re
import threading
from dataclasses import dataclass

import pytest
from model_server import model_server

import notebookflow as nf


@dataclass
class Note:
    topic: int
    body: str | None


@dataclass
class Span:
    first: int
    last: int


NOTES = [Note(0, f"{number:03}-{number:03}") for number in range(40)]  # Three of these fill a budget of 8.


def span(prompt):
    """Joins ranges, and fails the call if they are out of order or one is missing."""
    ranges = re.findall(r"(\d+)-(\d+)", prompt)
    assert [int(first) for first, _ in ranges[1:]] == [int(last) + 1 for _, last in ranges[:-1]]
    return f"{ranges[0][0]}-{ranges[-1][1]}"


def digesting(model, journals, notes=NOTES, **options):
    options = {"text": "body", "map": "Map", "reduce": "Reduce", "budget": 8} | options
    stages = nf.ai.map_reduce("digest", Note, model, **options)
    return nf.Flow("notes", nf.source("notes", Note, notes) >> stages, journals=journals)


def test_it_reduces_in_levels_in_order_and_within_the_budget_and_replays(tmp_path):
    with model_server(span) as server:
        flow = digesting(nf.ai.chat("m", server.url), tmp_path)
        archive = flow.run()
    assert archive.frame("digest").to_dict("records") == [{"reply": "000-039", "levels": 3}]
    assert len(server.prompts) == 14 + 5 + 2 + 1
    assert max(nf.ai.estimate_tokens(prompt.partition("\n\n")[2]) for prompt in server.prompts) <= 8
    assert archive.trace("digest_map", 1, to="digest_pieces")["text"].tolist() == ["003-003", "004-004", "005-005"]
    assert flow.verify(archive).matches


def test_map_calls_are_concurrent(tmp_path):
    together = threading.Barrier(4, timeout=10)

    def answer(prompt):
        if prompt.startswith("Map"):
            together.wait()
        return span(prompt)

    with model_server(answer) as server:
        archive = digesting(nf.ai.chat("m", server.url, concurrency=4, middleware=[]), tmp_path, NOTES[:12]).run()
    assert archive.frame("digest")["reply"].tolist() == ["000-011"]


def test_each_key_gets_a_typed_result(tmp_path):
    def model(prompt, returns=str):
        return span(prompt) if returns is str else returns(*map(int, span(prompt).split("-")))

    notes = [Note(1, "1-1"), Note(2, "7-7"), Note(1, None), Note(1, "2-2")]
    with digesting(model, tmp_path, notes, key="topic", returns=Span).start() as run:
        results = run.until("digest")["digest"]
    assert [(each.topic, each.reply) for each in results] == [(1, Span(1, 2)), (2, Span(7, 7))]


def test_no_input_makes_no_call(tmp_path):
    assert digesting(lambda prompt: 1 / 0, tmp_path, []).run().frame("digest").empty


def test_replies_that_do_not_shrink_stop_the_run(tmp_path):
    with pytest.raises(nf.HandlerError, match="do not shrink to the budget of 8 tokens: level 1"):
        digesting(lambda prompt: "x" * 30, tmp_path).run()


def test_a_changed_prompt_costs_only_its_own_calls(tmp_path):
    def careful(chunk):
        return f"{'Careful' if chunk.chunk == 2 else 'Map'}\n\n{chunk.text}"

    with model_server(span) as server:
        model = nf.ai.chat("m", server.url)
        archive = digesting(model, tmp_path).run()
        server.bodies.clear()
        digesting(model, tmp_path, map=careful).replay(archive, call_effects=True).finish()
    assert server.prompts == ["Careful\n\n006-006\n\n007-007\n\n008-008"]


def test_a_run_stopped_by_max_calls_resumes_without_paying_twice(tmp_path):
    with model_server(span) as server:
        with pytest.raises(nf.FlowError, match="max_calls"):
            digesting(nf.ai.chat("m", server.url, max_calls=16), tmp_path).run()
        archive = digesting(nf.ai.chat("m", server.url), tmp_path).resume().finish()
    assert archive.frame("digest")["reply"].tolist() == ["000-039"]
    assert len(server.prompts) == 22


@pytest.mark.parametrize("options", [{"text": "title"}, {"key": "title"}, {"key": len}, {"budget": 0}])
def test_bad_options_are_refused_at_once(tmp_path, options):
    with pytest.raises(nf.WiringError):
        digesting(str, tmp_path, **options)
