"""Builds the stand-ins for CANN's host libraries, and loads a tiling library against them."""

import ctypes
from functools import cache
from pathlib import Path

from gradfuzz.emulator import wheel
from gradfuzz.emulator.errors import NotEmulated
from gradfuzz.emulator.packages.compiler import library_of
from gradfuzz.emulator.shim import build

_SOURCES = Path(__file__).parent
# Empty libraries that depend on the stand-ins, so that lookups in any of them find those.
_FACADES = (
    "libascendalog.so",
    "libc_sec.so",
    "libexe_graph.so",
    "libplatform.so",
    "libregister.so",
    "libruntime.so",
    "libunified_dlog.so",
)
_STUB = """
extern "C" void *stub_{number}(void *object) __asm__("{symbol}");
void *stub_{number}(void *object) {{ return gradfuzz_lacking("{symbol}", object); }}
"""


@cache
def stand_ins() -> ctypes.CDLL:
    source = "".join(f'#include "{file.name}"\n' for file in sorted(_SOURCES.glob("*.cpp")))
    options = ["-D_GLIBCXX_USE_CXX11_ABI=0", f"-I{_SOURCES}"]
    path = library_of(source, options, name="libgradfuzz_stand_ins.so")
    library = ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
    for name in _FACADES:
        ctypes.CDLL(str(library_of("", ["-Wl,--no-as-needed", str(path)], name=name)))
    return library


def load_against_stand_ins(library: Path) -> None:
    """It binds all its symbols as it loads, so each that we lack gets a stub first."""
    if not library.is_file():
        raise NotEmulated(f"no {library.name} in its package")
    # The first of these also finds what the C and C++ libraries define.
    definers = [stand_ins(), ctypes.CDLL(build.CORE)]
    needed = sorted(wheel.undefined_symbols(library, optional=False))
    lacking = [name for name in needed if not any(hasattr(each, name) for each in definers)]
    source = 'extern "C" void *gradfuzz_lacking(const char *, void *);\n'
    source += "".join(_STUB.format(number=n, symbol=symbol) for n, symbol in enumerate(lacking))
    ctypes.CDLL(str(library_of(source, [], name="stubs.so")), mode=ctypes.RTLD_GLOBAL)
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        raise NotEmulated(f"a tiling library that does not load: {error}") from None
