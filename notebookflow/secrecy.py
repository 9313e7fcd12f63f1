"""Credentials stay out of what is written down. Error text and handler source pass through `scrub` on the way.

A value is known to be a credential if a connector or an effect was given it as one, if an environment variable with
a telling name holds it, or if the text around it says so.
"""

from __future__ import annotations

import os
import re
from functools import lru_cache
from typing import Any
from urllib.parse import quote

MASK = "***"
SECRET_CHARACTERS_MIN = 4  # Masking anything shorter would garble ordinary words and numbers.
ENVIRONMENT_CHARACTERS_MIN = 8  # There, "true" or "1024" may stand under a name such as TOKEN_LIMIT.
REMEMBERED_MAX = 1024

_WORDS = r"pass(?:word|wd|phrase)|secret|token|(?:api|access|secret|private)[_-]?key|authorization|credentials?"
_NAME = rf"(?:[a-z0-9]{{1,30}}[_.-]){{0,5}}(?:{_WORDS})"
# A token that marks a place in a listing is no credential, and a cursor must survive being journaled.
_PAGING = r"(?!(?:next|page|continuation|cursor|sync)[_-])"
_IS_NAME = re.compile(rf"{_PAGING}{_NAME}", re.IGNORECASE)
_IN_CONTEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?P<before>://[^\s/:@'\"]{0,200}:)[^\s/@'\"{}]{1,500}(?=@)",
        r"(?P<before>\b(?:Bearer|Basic) )(?=[a-z]{0,200}[0-9._~+/=-])[\w.~+/=-]{6,}",
        rf"(?P<before>[?&]{_PAGING}(?:{_NAME}|key|sig|signature)=)[^\s&#'\"{{}}]+",
        rf"(?P<before>(?<![\w.-]){_PAGING}{_NAME}['\"]?(?:: ?\w+)? ?[=:] ?b?(?P<quote>['\"]))"
        r"[^'\"\n{}]+(?=(?P=quote))",
        r"(?P<before>\bSecret(?:Str|Bytes)\(b?(?P<quote>['\"]))[^'\"\n]+(?=(?P=quote))",
    )
]
_remembered: dict[str, None] = {}


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """
    >>> is_secret_name("X-Api-Key"), is_secret_name("max_tokens"), is_secret_name("page_token")
    (True, False, False)
    """
    return bool(_IS_NAME.fullmatch(name))


def is_wrapped(value: object) -> bool:
    """It is a pydantic secret, or like one. A class of them counts too."""
    return hasattr(value, "get_secret_value")


def unwrapped(value: Any) -> Any:
    return value.get_secret_value() if is_wrapped(value) else value


def remember(secret: object) -> None:
    """Mask this value from now on, wherever it turns up."""
    text = unwrapped(secret)
    text = text.decode(errors="replace") if isinstance(text, bytes) else text
    if isinstance(text, str):
        for form in (text, quote(text, safe=""), re.sub(r"(?i)^(bearer|basic|token) +", "", text)):
            if len(form) >= SECRET_CHARACTERS_MIN and form not in _remembered:
                if len(_remembered) >= REMEMBERED_MAX:
                    _remembered.pop(next(iter(_remembered.copy())), None)
                _remembered[form] = None


def known() -> list[str]:
    """Every value that this process knows to be a credential."""
    in_environment = (os.environ[name] for name in os.environ if is_secret_name(name))
    return [*_remembered.copy(), *(value for value in in_environment if len(value) >= ENVIRONMENT_CHARACTERS_MIN)]


def scrub(text: str) -> str:
    """
    >>> scrub("cannot reach postgresql://app:hunter2@db/shop")
    'cannot reach postgresql://app:***@db/shop'
    """
    for secret in sorted(known(), key=len, reverse=True):
        text = text.replace(secret, MASK)
    for pattern in _IN_CONTEXT:
        text = pattern.sub(rf"\g<before>{MASK}", text)
    return text
