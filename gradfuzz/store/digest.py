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
    parts = [data.get(key) for key in _CONTENT_KEYS]
    if "settings" in data:
        # Only where there are any, so that the files from before there were keep their digests.
        parts.append(data["settings"])
    content = json.dumps(parts, sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:32]
