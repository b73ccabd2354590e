"""Telling cases apart by their content, whatever their files are called."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

_CONTENT_KEYS = ("op", "options", "operands", "property", "given")


def digest_of(data: Mapping[str, Any]) -> str:
    """`data` is a case file as gradfuzz writes it.

    Summaries store the result, so a change to it would leave every open finding open for ever.
    """
    content = json.dumps([data.get(key) for key in _CONTENT_KEYS], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:32]
