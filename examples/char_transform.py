"""The flow of notebooks/getting_started.ipynb as a script: spell out the digits of a text, and shout the rest.

python examples/char_transform.py
python examples/char_transform.py --verify
"""

from pydantic import BaseModel

import notebookflow as nf

TEXT = "hello 2024 world!\n42 is the answer.\nrust 1 python 0."
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SENTENCE_ENDS = (".", "!", "?")


class Character(BaseModel):
    char: str


class Fragment(BaseModel):
    text: str


class Draft(BaseModel):
    """What `collect_text` remembers between events."""

    text: str = ""
    sentences: int = 0


class Document(BaseModel):
    text: str
    sentences: int
    characters: int


@nf.transform
def transform_text(character: Character) -> Fragment:
    if character.char.isdecimal():
        return Fragment(text=DIGITS[int(character.char)])
    return Fragment(text=character.char.upper())


def to_document(draft: Draft) -> Document:
    return Document(text=draft.text, sentences=draft.sentences, characters=len(draft.text))


@nf.stateful(initial=Draft(), output=to_document)
def collect_text(draft: Draft, fragment: Fragment) -> None:
    if fragment.text in SENTENCE_ENDS and not draft.text.endswith(SENTENCE_ENDS):
        draft.sentences += 1
    draft.text += fragment.text


def report(document: Document) -> str:
    return f"{document.text}\n({document.sentences} sentences, {document.characters} characters)"


characters = nf.source("characters", Character, [Character(char=char) for char in TEXT])
output = nf.console("output", Document, format=report)

flow = nf.Flow("char_transform", characters >> transform_text >> collect_text >> output)

if __name__ == "__main__":
    nf.main(flow)
