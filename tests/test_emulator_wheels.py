"""Whatever torch_npu is installed, played by folders that hold only what the emulator reads."""

import builtins
import shutil
import struct
import sys

import pytest
from emulator_process import needs_emulator
from fake_target import Card

from gradfuzz import emulator
from gradfuzz.commands.doctor import doctor
from gradfuzz.emulator import wheel
from gradfuzz.emulator.shim import build
from gradfuzz.model.errors import TargetError
from gradfuzz.targets.spec import TargetSpec

pytestmark = needs_emulator
V11, V12 = (f"__pybind11_internals_v{number}_system_libstdcpp__" for number in (11, 12))
LIBRARIES = {"torch": "libtorch_python.so", "torch_npu": "libtorch_npu.so"}


def library(imports, texts):
    """An ELF file with a table of undefined symbols, and some strings."""
    names, symbols = b"\0", b""
    for name in imports:
        symbols += struct.pack("<I20x", len(names))
        names += name.encode() + b"\0"
    names += "".join(f"{text}\0" for text in texts).encode()
    header = struct.pack("<6s34xQ12xH2x", b"\x7fELF\x02\x01", 64, 2)
    symbol_table = struct.pack("<4xI16xQQI20x", 11, 192, len(symbols), 1)
    name_table = struct.pack("<4xI16xQQ24x", 3, 192 + len(symbols), len(names))
    return header + symbol_table + name_table + symbols + names


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(package, version, pybind=V11, imports=(), kernels=()):
        folder = tmp_path / "packages" / package
        (folder / "lib").mkdir(parents=True, exist_ok=True)
        (folder / "version.py").write_text(f"__version__ = {version!r}\ngit_version = '1'\n")
        texts = [pybind, *(f"{kernel}GetWorkspaceSize" for kernel in kernels)]
        (folder / "lib" / LIBRARIES[package]).write_bytes(library(imports, texts))
        return folder

    monkeypatch.setattr(wheel, "_directory", lambda package: tmp_path / "packages" / package)
    return install


@pytest.mark.parametrize(
    ("npu", "torch", "tried"),
    [
        ("2.7.1", "2.7.1+cpu", True),
        ("2.10.0", "2.10.0", True),
        ("2.7.1+gitabc", "2.7.1+cpu", False),
        ("2.7.1.post4", "2.7.1", False),
        ("2.15.0.dev20270101", "2.15.0a0+git123", False),
        ("2.9.1", "2.9.0+cpu", False),
    ],
)
def test_any_release_is_taken_and_an_untried_one_is_called_so(install, npu, torch, tried):
    install("torch_npu", npu)
    install("torch", torch)
    remark = TargetSpec("emulator").resolved().remark
    assert (remark is None) == tried
    assert tried or remark.startswith(f"torch_npu {npu} with torch {torch} is untried")


def test_every_report_of_a_run_says_that_the_release_is_untried(install, tmp_path):
    install("torch_npu", "2.8.0+gitabc")
    install("torch", "2.8.0")
    status, _ = Card().run(tmp_path / "out", "relu", target="emulator", cases=3, no_known=True)
    assert status == 0
    for name in ("summary.json", "summary.md", "report.html", "junit.xml"):
        assert "2.8.0+gitabc with torch 2.8.0 is untried" in (tmp_path / "out" / name).read_text()


def test_doctor_says_so_even_if_the_target_does_not_start(install, monkeypatch, capsys):
    def refuse(spec):
        raise TargetError("no worker")

    install("torch_npu", "2.8.0")
    install("torch", "2.8.0")
    monkeypatch.setattr("gradfuzz.run.local.Nursery", refuse)
    assert doctor({"target": "emulator"}) == 3
    assert "torch_npu 2.8.0 with torch 2.8.0 is untried" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("torch", "pybind", "cause"),
    [
        ("2.1.0+cpu", V12, r"torch_npu 2.14.0 needs torch 2.14, not 2.1.0\+cpu"),
        ("2.14.1", V11, rf"different pybind11 internals \({V12}, {V11}\)"),
    ],
)
def test_a_mismatched_torch_is_explained_before_any_import(install, torch, pybind, cause):
    install("torch_npu", "2.14.0", V12)
    install("torch", torch, pybind)
    with pytest.raises(emulator.EmulatorError, match=f"{cause}.*install the CPU build"):
        emulator.start()
    assert "torch_npu" not in sys.modules


def test_a_registry_that_the_environment_shares_is_no_mismatch(install, monkeypatch):
    install("torch_npu", "2.7.1", V12)
    install("torch", "2.7.1", V11)
    monkeypatch.setattr(builtins, V12, object(), raising=False)
    assert emulator.unavailable_reason() is None


def test_a_cuda_torch_is_refused(install):
    install("torch_npu", "2.9.1")
    (install("torch", "2.9.1+cu128") / "lib" / "libtorch_cuda.so").touch()
    assert "only loads beside the CPU build" in emulator.unavailable_reason()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: shutil.rmtree(folder / "lib"), "libtorch_npu.so: No such file"),
        (lambda folder: (folder / "lib/libtorch_npu.so").write_text(""), "not a 64-bit ELF"),
        (lambda folder: (folder / "version.py").unlink(), "gives no version"),
    ],
)
def test_an_unfinished_build_is_explained(install, damage, cause):
    install("torch", "2.9.1")
    damage(install("torch_npu", "2.9.1"))
    assert cause in emulator.unavailable_reason()


def test_the_shim_is_cached_by_what_the_wheel_needs(install):
    def entry(version, imports=("aclInit",), kernels=("aclnnRelu",)):
        install("torch_npu", version, imports=imports, kernels=kernels)
        return build._cache_entry()

    first = entry("2.7.1")
    assert entry("2.8.0", imports=["aclInit", "malloc"]) == first
    assert entry("2.7.1", kernels=["aclnnRelu", "aclnnGlu"]) != first
    assert entry("2.7.1", imports=["aclInit", "HcclAllReduce"]) != first
