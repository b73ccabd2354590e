"""The settings of torch_npu that a case runs under. Other targets have none, and ignore them."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from gradfuzz.model.printing import PrintsBriefly

SettingName = Literal["task_queue", "internal_formats", "second_stream"]
SettingValue = bool | int


@dataclass(frozen=True)
class DeviceSettings(PrintsBriefly):
    """The defaults are not torch_npu's. They are those in which a failure is easiest to read, and
    they are part of the case file format: a file that names no settings has them.
    """

    # TASK_QUEUE_ENABLE, with 0 for ASCEND_LAUNCH_BLOCKING=1. A process reads these only once.
    task_queue: int = 0
    # torch.npu.config.allow_internal_format.
    internal_formats: bool = True
    # Whether the call is made on a stream other than the default one.
    second_stream: bool = False

    def __post_init__(self) -> None:
        if self.task_queue not in values_of("task_queue"):
            raise ValueError(f"task_queue must be 0, 1 or 2, not {self.task_queue}")

    @property
    def changed(self) -> dict[str, SettingValue]:
        """Those that are not at their defaults."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value != getattr(BASELINE, name)}

    def with_value(self, name: str, value: Any) -> "DeviceSettings":
        return replace(self, **{name: value})

    @property
    def launch_environment(self) -> dict[str, str]:
        if not self.task_queue:
            return {"ASCEND_LAUNCH_BLOCKING": "1"}
        return {"ASCEND_LAUNCH_BLOCKING": "0", "TASK_QUEUE_ENABLE": str(self.task_queue)}


_WORDS: dict[str, dict[SettingValue, str]] = {
    "task_queue": {0: "blocking launch", 1: "task queue level 1", 2: "task queue level 2"},
    "internal_formats": {True: "internal formats on", False: "internal formats off"},
    "second_stream": {False: "the default stream", True: "a second stream"},
}


def setting_in_words(name: str, value: SettingValue) -> str:
    return _WORDS[name][value]


def values_of(name: str) -> list[SettingValue]:
    return list(_WORDS[name])


BASELINE = DeviceSettings()
