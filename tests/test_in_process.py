"""Tests share a process, and none may depend on what ran in it before."""

import os
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from gradfuzz.catalog import all_ops

RUN = "run --target cpu --properties gradients --cases 3 --max-elements 9"
OP_FILE = """
    import gradfuzz
    from naming import NAME

    gradfuzz.implements("relu", lambda x, inplace: x.relu(), name=NAME)
"""
NOTING_THE_VARIABLE = """
    import os, pathlib
    pathlib.Path("noted").write_text(os.environ.get("FOR_ONE_COMMAND", "unset"))
"""


def test_a_command_sees_its_own_files_and_leaves_nothing_behind(here):
    def state():
        return list(all_ops()), list(sys.path), os.getcwd(), "naming" in sys.modules

    before = state()
    here.write("mine.py", OP_FILE)
    for name in ("first", "the_second"):
        here.write("naming.py", f"NAME = {name!r}")
        done = here.gradfuzz(f"{RUN} --op-file mine.py")
        assert [op["op"] for op in done.summary["ops"]] == [name]
        assert done.op(name)["outcomes"]["passed"] > 0
        assert state() == before


def test_a_worker_has_the_folder_and_the_variables_of_its_command(here):
    run = f"{RUN} --ops relu --preload {here.write('noting.py', NOTING_THE_VARIABLE)}"
    here.gradfuzz(run, FOR_ONE_COMMAND="set")
    assert (here.folder / "noted").read_text() == "set"
    here.gradfuzz(run)
    assert (here.folder / "noted").read_text() == "unset"


def test_seeded_draws_do_not_depend_on_what_is_imported(tmp_path_factory, monkeypatch):
    drawn = []

    @settings(derandomize=True, database=None, deadline=None, max_examples=200)
    @given(st.integers(7_000_000, 8_000_000))
    def draw(number):
        drawn.append(number)

    draw()
    before = list(drawn)
    drawn.clear()
    folder = tmp_path_factory.mktemp("modules")
    (folder / "with_a_constant.py").write_text("NUMBER = 7_654_321")
    monkeypatch.syspath_prepend(folder)
    __import__("with_a_constant")
    draw()
    assert drawn == before
