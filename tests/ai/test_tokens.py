import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import notebookflow as nf
from notebookflow.ai import chunk, estimate_tokens


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.text("ab .é東🙂", max_size=80), max_size=12), st.integers(2, 30))
def test_chunks_fit_the_budget_and_keep_every_character_in_order(texts, budget):
    chunks = chunk(texts, budget)
    assert all(0 < estimate_tokens(each) <= budget for each in chunks)
    assert "".join(chunks).replace("\n\n", "") == "".join(texts)


def test_a_text_that_fits_is_never_split():
    assert chunk(["a b", "c d", "e f g", "h"], 4, count=lambda text: len(text.split())) == ["a b\n\nc d", "e f g\n\nh"]


def test_splitting_counts_text_in_proportion_to_its_length():
    def counted(words):
        sizes = []
        chunk("word " * words, 50, count=lambda text: sizes.append(len(text)) or estimate_tokens(text))
        return sum(sizes)

    assert counted(10_000) < 11 * counted(1000)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["x" * 40], {"oversized": "refuse"}, "about 10 tokens, and the budget is 1"),
        (["🙂"], {}, "too small even for"),
        ([7], {}, "not a int"),
    ],
)
def test_what_cannot_be_chunked_is_refused(texts, options, message):
    with pytest.raises(nf.InvalidInput, match=message):
        chunk(texts, 1, **options)
