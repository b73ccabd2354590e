"""Fuzzes mx_driving's Ascend C kernels on the emulator.

`make ascend-c` calls it. It builds .venv-ascend-c, and passes its arguments on to `gradfuzz run`.
"""

import os
import sys

from releases import ROOT, NotGreen, build, clean_environment, python_in, step

PREFIX = ROOT / ".venv-ascend-c"
# mx_driving's host code is compiled against torch 2.6 to 2.8.
RELEASE = "2.7.1"
MX_DRIVING = "mx-driving==26.2.0.post2"
# Written last, so that a set-up that failed half-way is redone.
INSTALLED = PREFIX / "installed"
DEFAULTS = {
    "--target": "emulator",
    "--ops": "family:driving,add_relu",
    "--out": "findings/ascend-c",
    "--time": "5m",
}


def install() -> None:
    build(RELEASE, PREFIX)
    if INSTALLED.is_file() and INSTALLED.read_text() == MX_DRIVING:
        return
    pip = [python_in(PREFIX), "-m", "pip", "install", "-q"]
    # Of all that mx_driving asks for, its ops need only scipy. Exported tests need expecttest.
    step("installing scipy", *pip, "scipy", "expecttest")
    step("installing mx_driving", *pip, "--no-deps", MX_DRIVING)
    INSTALLED.write_text(MX_DRIVING)


def options(given: list[str]) -> list[str]:
    named = {word.partition("=")[0] for word in given}
    if "--cases" in named:
        named.add("--time")
    if "--like" in named:
        named.add("--ops")
    return [*(f"{flag}={value}" for flag, value in DEFAULTS.items() if flag not in named), *given]


if __name__ == "__main__":
    try:
        install()
    except (NotGreen, OSError) as error:
        sys.exit(f"gradfuzz set-up: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    os.chdir(ROOT)
    command = [str(python_in(PREFIX)), "-m", "gradfuzz", "run", *options(sys.argv[1:])]
    os.execve(command[0], command, clean_environment())
