"""Reading a JSON object member by member, so that a file of any size takes little memory.

Streaming parsers refuse the bare Infinity and NaN that Python writes; its own decoder takes them.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

_CHUNK = 2**20
_LARGEST_VALUE = 2**26
# An error this close to the end of the text may come from a word or a number that is cut in two.
_LONGEST_TOKEN = 64
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_CUT = "the file ends early; was the program that wrote it stopped, or the copy cut short?"


class JsonStream:
    """Every method raises ValueError, with the cause, on text that is not JSON."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._decoder = file, json.JSONDecoder()
        self._text, self._at, self._lines_dropped = "", 0, 0

    def keys(self) -> Iterator[str]:
        """Those of the object that comes next. The caller reads each key's value in turn."""
        self._expect("{")
        if self.peek() == "}":
            self._expect("}")
            return
        while True:
            if self.peek() != '"':
                self._expect('"')
            key = self.value()
            self._expect(":")
            yield key
            if self._expect(",}") == "}":
                return

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except RecursionError:
                raise self._invalid(self._at, "nested too deeply") from None
            except json.JSONDecodeError as error:
                near_end = len(self._text) - error.pos < _LONGEST_TOKEN
                if not near_end and not error.msg.startswith("Unterminated string"):
                    raise self._invalid(error.pos, error.msg) from None
                if not self._read_more():
                    raise ValueError(_CUT) from None
            else:
                # A number at the very end may go on in the next chunk.
                if len(self._text) - end >= _LONGEST_TOKEN or not self._read_more():
                    self._at = end
                    return value

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found.group()

    def _expect(self, characters: str) -> str:
        if not (character := self.peek()):
            raise ValueError(_CUT)
        if character not in characters:
            raise self._invalid(self._at, f"expected {' or '.join(characters)}")
        self._at += 1
        return character

    def _read_more(self) -> bool:
        pending = len(self._text) - self._at
        if pending > _LARGEST_VALUE:
            raise self._invalid(self._at, f"one value is longer than {_LARGEST_VALUE >> 20} MB")
        if chunk := self._file.read(max(_CHUNK, pending)):
            self._lines_dropped += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + chunk, 0
        return bool(chunk)

    def _invalid(self, at: int, cause: str) -> ValueError:
        line = self._lines_dropped + self._text.count("\n", 0, at) + 1
        return ValueError(f"not valid JSON at line {line}: {cause}")
