"""Credentials reach no journal, manifest or error."""

import pytest
from counting import Number, numbers

import notebookflow as nf
from notebookflow import secrecy


@pytest.mark.parametrize(
    "text",
    [
        "https://user:s3cr3t-value@host/path",
        "headers={'Authorization': 'Bearer s3cr3t-value'}",
        "GET /v1/items?page=2&api_key=s3cr3t-value&x=1",
        'connect(password="s3cr3t-value")',
        'def charge(order, api_key: str = "s3cr3t-value"):',
        '{"sasl.password": "s3cr3t-value"}',
        'key = SecretStr("s3cr3t-value")',
    ],
)
def test_a_credential_is_known_by_what_surrounds_it(text):
    assert "s3cr3t" not in secrecy.scrub(text)
    assert secrecy.MASK in secrecy.scrub(text)


@pytest.mark.parametrize(
    "text",
    [
        "?page_token=abc123",
        'f"Bearer {token}"',
        "max_tokens='12'",
        "Basic arithmetic",
        'key="account_id"',
        "a://b:80/c",
    ],
)
def test_other_text_is_left_alone(text):
    assert secrecy.scrub(text) == text


@pytest.mark.parametrize("on_error", ["stop", "record"])
def test_neither_source_nor_failures_carry_one_to_disk(monkeypatch, on_error):
    monkeypatch.setenv("SHOP_API_KEY", "from-the-" + "environment")
    secrecy.remember("was-" + "remembered")

    @nf.transform
    def call(number: Number) -> Number:
        password = "written-in-the-source"
        raise PermissionError(f"{len(password)} from-the-{'environment'} was-{'remembered'}")

    run = nf.Flow("leaky", nf.source("numbers", Number, numbers(1)) >> call, on_error=on_error).start()
    shown = ""
    try:
        run.finish()
    except nf.HandlerError as error:
        shown = f"{error} {error.traceback}"
    assert len(run.archive.errors()) == 1
    written = shown.encode() + b"".join(path.read_bytes() for path in run.archive.path.iterdir())
    assert b"PermissionError" in written
    for secret in (b"written-in-the-source", b"from-the-environment", b"was-remembered"):
        assert secret not in written
