"""Starting the emulator: requirements, the build cache and running scripts."""

import platform

import pytest
from emulator_process import needs_emulator, output_of, spawn

from gradfuzz import emulator

START = "from gradfuzz import emulator; emulator.start(); print('started')"


def test_asking_about_the_emulator_imports_nothing_heavy():
    code = """
        import sys
        from gradfuzz import emulator
        emulator.unavailable_reason()
        print(sorted({"numpy", "torch", "torch_npu"} & set(sys.modules)))
    """
    assert output_of(spawn(code)) == "[]"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"chip": "Ascend1"}, "choose from Ascend910B3"), ({"devices": 0}, "1 to 16 devices")],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(emulator.EmulatorError, match=message):
        emulator.start(**arguments)


def test_other_systems_are_refused(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert "Linux" in emulator.unavailable_reason()


@needs_emulator
def test_an_empty_cache_needs_a_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    assert "no C compiler" in emulator.unavailable_reason()


@needs_emulator
def test_a_failing_compiler_is_reported(tmp_path):
    _, stderr = spawn(START, XDG_CACHE_HOME=str(tmp_path), CC="false").communicate()
    assert "EmulatorError: false could not build libascendcl.so" in stderr


@needs_emulator
def test_concurrent_builders_leave_one_usable_cache_entry(tmp_path):
    builders = [spawn(START, XDG_CACHE_HOME=str(tmp_path)) for _ in range(3)]
    assert [output_of(builder) for builder in builders] == ["started"] * 3
    assert len(list((tmp_path / "gradfuzz" / "emulator").iterdir())) == 1
    without_compiler = spawn(START, XDG_CACHE_HOME=str(tmp_path), CC=str(tmp_path / "absent"))
    assert output_of(without_compiler) == "started"


@needs_emulator
def test_an_unwritable_cache_is_bypassed(tmp_path):
    (tmp_path / "file").touch()
    assert output_of(spawn(START, XDG_CACHE_HOME=str(tmp_path / "file"))) == "started"


@needs_emulator
def test_start_prepares_the_process_without_threads():
    code = """
        import os, sys
        from gradfuzz import emulator
        emulator.start()
        emulator.start()
        assert len(os.listdir("/proc/self/task")) == 1
        assert "torch_npu" not in sys.modules
        assert "ASCEND_HOME_PATH" not in os.environ
        assert os.environ["ASCEND_LAUNCH_BLOCKING"] == "1"
        try:
            emulator.start(chip="Ascend910A")
        except emulator.EmulatorError as error:
            print(error)
    """
    process = spawn(code, ASCEND_HOME_PATH="/absent")
    assert "already emulates" in output_of(process)


def run_script(script, *args, **keywords):
    call = f"emulator.run_script({str(script)!r}, {list(args)}, **{keywords})"
    process = spawn(f"from gradfuzz import emulator; {call}")
    stdout, stderr = process.communicate(timeout=180)
    return process.returncode, stdout, stderr


@needs_emulator
def test_a_script_runs_as_under_python(tmp_path):
    (tmp_path / "neighbour.py").write_text("STATUS = 7")
    script = tmp_path / "main.py"
    script.write_text(
        "import sys, neighbour, torch\n"
        "print(__name__, sys.argv[1:], torch.npu.get_device_name(0))\n"
        "sys.exit(neighbour.STATUS)\n"
    )
    status, stdout, _ = run_script(script, "-v", "a b", chip="Ascend910A")
    assert status == 7
    assert stdout == "__main__ ['-v', 'a b'] Ascend910A\n"


@needs_emulator
def test_a_script_that_raises_shows_only_its_own_frames(tmp_path):
    script = tmp_path / "main.py"
    script.write_text("raise ValueError('from the script')")
    status, _, stderr = run_script(script)
    assert status == 1
    assert "ValueError: from the script" in stderr
    assert "runpy" not in stderr


def test_a_missing_script_is_reported(tmp_path):
    with pytest.raises(emulator.EmulatorError, match="cannot read the script"):
        emulator.run_script(str(tmp_path / "absent.py"), [])
