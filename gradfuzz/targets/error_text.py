"""Reading what any backend's error says."""

import re

_LINE_LENGTH = 400
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory", re.IGNORECASE)
_UNSUPPORTED = re.compile(
    "|".join(
        [
            r"\bnot (?:yet |been |currently )?implemented\b",
            # Python says "unsupported operand type(s)" of a plain mistake in the calling code.
            r"\bunsupport(?!ed operand type|ed format )",
            r"(?:\bnot|n't|\bcannot) (?:yet |currently |be )?support",
            r"\bonly support",
            r"does not have a deterministic implementation",
            r"unsafe to autocast",
            r"expected \w+ to be on cpu",
        ]
    ),
    re.IGNORECASE,
)


def says_out_of_memory(text: str) -> bool:
    return _OUT_OF_MEMORY.search(text) is not None


def says_unsupported(text: str) -> bool:
    return _UNSUPPORTED.search(text) is not None


def one_line(error: BaseException, text: str) -> str:
    """Short, and fit to print or store: bytes that were not UTF-8 arrive as lone surrogates."""
    line = f"{type(error).__name__}: {text}"
    return line.encode(errors="backslashreplace").decode()[:_LINE_LENGTH]
