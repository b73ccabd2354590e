"""Dealing device settings to an op's cases, so that even a short search covers them all."""

import os
from collections.abc import Iterator
from random import Random
from typing import Any

from gradfuzz.model.device_settings import BASELINE, DeviceSettings, SettingValue, setting_in_words
from gradfuzz.targets.spec import ASCEND, TargetInfo

# By setting: its values, each as many times as it comes up in one round of cases.
Decks = dict[str, list[SettingValue]]

# A queued case is run twice, so most cases are not queued. Level 1 is torch_npu's default.
_BLOCKING = [0] * 9
_QUEUED = [1, 1, 2]
_SECOND_STREAM: list[SettingValue] = [False, False, False, True]
# For a chip that has them off by default. Those who turn them on run base formats too.
_INTERNAL_FORMATS: list[SettingValue] = [False, False, False, True]


def decks_for(info: TargetInfo) -> Decks:
    if info.kind not in ASCEND:
        return {}
    decks: Decks = {"task_queue": _BLOCKING + _queue_levels(), "second_stream": _SECOND_STREAM}
    if info.internal_formats_are_optional:
        decks["internal_formats"] = _INTERNAL_FORMATS
    return decks


def values_covered(info: TargetInfo) -> dict[str, list[SettingValue]]:
    return {name: sorted(set(deck)) for name, deck in decks_for(info).items()}


def settings_wanted(info: TargetInfo, *, has_base_formats: bool) -> list[str]:
    """In words, those that differ from the baseline."""
    covered = values_covered(info)
    if not has_base_formats:
        covered.pop("internal_formats", None)
    return [
        setting_in_words(name, value)
        for name, values in covered.items()
        for value in values
        if value != getattr(BASELINE, name)
    ]


def _queue_levels() -> list[int]:
    """A user who has chosen how to launch gets no other level."""
    level = os.environ.get("TASK_QUEUE_ENABLE", "").strip()
    if level == "0" or os.environ.get("ASCEND_LAUNCH_BLOCKING", "").strip() == "1":
        return []
    return [int(level)] * len(_QUEUED) if level in ("1", "2") else _QUEUED


def dealt(info: TargetInfo, rng: Random) -> Iterator[DeviceSettings]:
    """Without end. Each setting is shuffled by itself, so every combination comes up in time."""
    values = {name: _shuffled_rounds(deck, rng) for name, deck in decks_for(info).items()}
    while True:
        yield DeviceSettings(**{name: next(each) for name, each in values.items()})


def with_the_chips_formats(info: TargetInfo) -> DeviceSettings:
    """For a case that is run just once: internal formats as the chip has them by default."""
    return (
        DeviceSettings(internal_formats=False) if info.internal_formats_are_optional else BASELINE
    )


def _shuffled_rounds(deck: list[SettingValue], rng: Random) -> Iterator[Any]:
    while True:
        yield from rng.sample(deck, len(deck))
