"""The pytest entry point. Every suite loads it, so it only adds options until it is wanted."""

import os

import pytest

from gradfuzz.run import options

_PROPERTIES = os.path.realpath(os.path.join(os.path.dirname(__file__), "properties"))
FUZZ_OPTIONS = options.COMMON | options.SEARCH | options.REPLAY


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradfuzz")
    for name, (metavar, repeats, text) in FUZZ_OPTIONS.items():
        if metavar is None:
            group.addoption(f"--fuzz-{name}", action="store_true", help=text)
        else:
            action = "append" if repeats else "store"
            group.addoption(f"--fuzz-{name}", action=action, metavar=metavar, help=text)


# First, because Hypothesis loads the profile, and xdist reads its options, in this same hook.
@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    # `gradfuzz run --workers` brings a distributor, and is the controller itself.
    is_command = config.pluginmanager.has_plugin("gradfuzz-distributor")
    is_worker = "gradfuzz" in getattr(config, "workerinput", {})
    if is_worker or (not is_command and any(map(_names_properties, config.args))):
        activate(config)
    profile = config.getoption("hypothesis_profile", None)
    if profile in options.PROFILES:
        from hypothesis import settings
        from hypothesis.errors import InvalidArgument

        try:
            # Another suite may have a "nightly" of its own.
            settings.get_profile(profile)
        except InvalidArgument:
            settings.register_profile(profile, settings.get_profile("default"), deadline=None)


def activate(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin("gradfuzz-run") and not config.option.help:
        from gradfuzz.pytest_run import register

        register(config)


def _names_properties(argument: str) -> bool:
    path = os.path.realpath(argument.partition("::")[0])
    return argument.startswith("gradfuzz.properties") or f"{path}/".startswith(f"{_PROPERTIES}/")
