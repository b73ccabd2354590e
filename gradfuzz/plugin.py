"""The pytest entry point. Every suite loads it, so it only adds options until it is wanted."""

import os
from typing import Any

import pytest

from gradfuzz.run.options import FUZZ_OPTIONS, PROFILES

_PROPERTIES = os.path.realpath(os.path.join(os.path.dirname(__file__), "properties"))
_CONTROLLER = "gradfuzz-run"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradfuzz")
    for name, (metavar, repeats, text) in FUZZ_OPTIONS.items():
        if metavar is None:
            group.addoption(f"--fuzz-{name}", action="store_true", help=text)
        else:
            action = "append" if repeats else "store"
            group.addoption(f"--fuzz-{name}", action=action, metavar=metavar, help=text)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    """pytest picks its root before it knows our options, and takes their paths for test paths."""
    words, joined = list(config.invocation_params.args), list[str]()
    takes_value = {f"--fuzz-{name}" for name, (metavar, _, _) in FUZZ_OPTIONS.items() if metavar}
    for word in map(str, words):
        if joined and joined[-1] in takes_value and os.path.exists(word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    root_is_ours = config.inipath and config.invocation_params.dir.is_relative_to(config.rootpath)
    if len(joined) == len(words) or root_is_ours or config.option.file_or_dir:
        return None
    return pytest.main(joined, list(config.invocation_params.plugins or ()))


# First, because Hypothesis loads the profile, and xdist reads its options, in this same hook.
@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if any(map(_names_properties, config.args)) and not config.option.help:
        # Each of our workers searches every op on a card of its own, which xdist cannot arrange.
        gateways = list(getattr(config.option, "tx", None) or ())
        config.option.tx, config.option.dist, config.option.numprocesses = [], "no", None
        _controller(config, gateways)
    profile = config.getoption("hypothesis_profile", None)
    if profile in PROFILES:
        from hypothesis import settings
        from hypothesis.errors import InvalidArgument

        try:
            # Another suite may have a "nightly" of its own.
            settings.get_profile(profile)
        except InvalidArgument:
            settings.register_profile(profile, settings.get_profile("default"), deadline=None)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "gradfuzz_run" in metafunc.fixturenames:
        property_name = getattr(metafunc.function, "gradfuzz_property", None)
        _controller(metafunc.config, []).parametrize(metafunc, property_name)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Under xdist, the worker that conducted the run sends its ending to the main process."""
    if data := getattr(node, "workeroutput", {}).get("gradfuzz"):
        from gradfuzz.pytest_run.ending import Ending

        node.config.pluginmanager.register(Ending(**data))


@pytest.fixture
def gradfuzz_run(request: pytest.FixtureRequest) -> Any:
    """For the tests that `gradfuzz.for_all` makes: what the run found."""
    return _controller(request.config, []).outcomes


def _controller(config: pytest.Config, gateways: list[str]) -> Any:
    if not config.pluginmanager.has_plugin(_CONTROLLER):
        from gradfuzz.model.errors import UsageError
        from gradfuzz.model.imports import keep_autoload_off, lasting_imports

        keep_autoload_off()
        with lasting_imports():
            from gradfuzz.pytest_run.controller import Controller

        if hasattr(config, "workerinput"):
            # xdist has taken -n for itself, and the run is to have as many workers of its own.
            config.option.fuzz_workers = str(config.workerinput["workercount"])
        config.addinivalue_line("markers", "large: a corpus case that only --fuzz-large replays")
        try:
            config.pluginmanager.register(Controller(config, gateways), _CONTROLLER)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
    return config.pluginmanager.get_plugin(_CONTROLLER)


def _names_properties(argument: str) -> bool:
    path = os.path.realpath(argument.partition("::")[0])
    return argument.startswith("gradfuzz.properties") or f"{path}/".startswith(f"{_PROPERTIES}/")
