"""The command line. Each command imports its work when it runs, so that --help stays instant."""

import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from gradfuzz.model.errors import GradfuzzError, TargetError, UsageError, own_error
from gradfuzz.model.imports import import_for_backward, keep_autoload_off, lasting_imports
from gradfuzz.run import options

if TYPE_CHECKING:
    from gradfuzz.targets.nursery import Nursery

Command = Callable[..., Any]
_PATH = click.Path(path_type=Path)
_EXPORT_OPTIONS = ("chip", "jit", "no-jit", "preload", "op-file", "timeout", "risky")
_verbose = click.option(
    "-v", "--verbose", is_flag=True, help="list every op, gap, known issue and note"
)


def _with(table: options.OptionTable) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for name, (metavar, repeats, text) in reversed(table.items()):
            kind: dict[str, Any] = {"metavar": metavar} if metavar else {"is_flag": True}
            command = click.option(f"--{name}", multiple=repeats, help=text, **kind)(command)
        return command

    return decorate


@contextlib.contextmanager
def _head_start(
    given: dict[str, Any], *, wanted: bool = True, searching: bool = True
) -> Iterator["Nursery | None"]:
    """Lets the workers' parent import torch while this process does."""
    from gradfuzz.run.settings import Settings
    from gradfuzz.targets.nursery import Nursery

    settings, nursery = Settings.parse(given), None
    # The run itself reports a target that cannot start.
    with contextlib.suppress(TargetError):
        if wanted and settings.workers == 1:
            nursery = Nursery(settings.target.resolved(), searching=searching)
    with contextlib.closing(nursery) if nursery else contextlib.nullcontext():
        yield nursery


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="gradfuzz")
def _commands() -> None:
    """Fuzz gradients on an Ascend NPU against a float64 reference.

    Exit status: 0 nothing new; 1 a new finding; 2 bad usage or an unreadable file; 3 the run is
    no evidence: the target did not start, an op was not reached, or gradfuzz itself failed.
    """


@_commands.command()
@_with(options.SEARCH | options.COMMON | options.REPLAY)
@click.option(
    "--tx", multiple=True, metavar="SPEC", help="an xdist gateway to run on, such as 8*ssh=host"
)
@_verbose
def run(tx: tuple[str, ...], **given: Any) -> None:
    """Replay your own corpus, generate cases, and shrink and save what fails."""
    with _head_start(given, wanted=not tx) as nursery:
        with lasting_imports():
            from gradfuzz.commands.run import run

            import_for_backward()
        sys.exit(run(given, list(tx), nursery))


@_commands.command()
@click.argument("paths", nargs=-1, type=_PATH)
@_with(options.COMMON | options.REPLAY)
@_verbose
def replay(paths: tuple[Path, ...], **given: Any) -> None:
    """Run case files or folders of them; by default, the corpus."""
    with _head_start(given, searching=False) as nursery:
        with lasting_imports():
            from gradfuzz.commands.replay import replay

            import_for_backward()
        sys.exit(replay(given, list(paths), nursery))


@_commands.command()
@click.argument("case", type=_PATH)
@click.option("--known", metavar="REASON", help="also accept it as a known issue, with its cause")
@click.option("--corpus", type=_PATH, default="corpus", metavar="DIR", help="default: corpus")
def keep(case: Path, known: str | None, corpus: Path) -> None:
    """Add a finding to your corpus as a regression case."""
    from gradfuzz.commands.keep import keep

    keep(case, corpus, known)


@_commands.command()
@click.argument("case", type=_PATH)
@click.option("--out", type=_PATH, default="export", metavar="DIR", help="default: export")
@click.option("--target", metavar="NAME", help="default: the one that the case failed on")
@_with({name: options.COMMON[name] for name in _EXPORT_OPTIONS})
def export(case: Path, out: Path, **given: Any) -> None:
    """Write a bug report and a regression test for a case that fails."""
    from gradfuzz.commands.export import export

    export(case, out, given)


@_commands.command()
@click.argument("runs", nargs=-1, required=True, type=_PATH, metavar="DIR...")
@click.option(
    "--against", type=_PATH, metavar="DIR", help="an earlier run: show what is new or fixed"
)
@click.option(
    "--base",
    type=_PATH,
    multiple=True,
    metavar="DIR",
    help="a replay of the findings on a pull request's base: those that fail there too are not new",
)
@click.option("--out", type=_PATH, default="report", metavar="DIR", help="default: report")
@_verbose
def report(
    runs: tuple[Path, ...], against: Path | None, base: tuple[Path, ...], out: Path, verbose: bool
) -> None:
    """Merge the reports of several runs."""
    from gradfuzz.reports.merge import report
    from gradfuzz.store.exit_status import exit_status_of

    summary, lines = report(list(runs), against, out, bases=base, verbose=verbose)
    print("\n".join(lines))
    sys.exit(exit_status_of(summary).status)


@_commands.command()
@_with({"op-file": options.COMMON["op-file"]})
def ops(op_file: tuple[str, ...]) -> None:
    """List the ops, and what each varies."""
    from gradfuzz.commands.ops import list_ops

    list_ops(map(Path, op_file))


@_commands.command()
@_with(options.TARGET)
def doctor(**given: Any) -> None:
    """Say what this machine can test, and how to mend what it cannot."""
    from gradfuzz.commands.doctor import doctor

    sys.exit(doctor(given))


@_commands.command(context_settings={"allow_interspersed_args": False})
@_with({"chip": options.TARGET["chip"]})
@click.option("--preload", multiple=True, metavar="FILE", help="a Python file to run first")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def emulate(chip: str | None, preload: tuple[str, ...], script: str, args: tuple[str, ...]) -> None:
    """Run any Python script with torch_npu on the emulator."""
    from gradfuzz import emulator
    from gradfuzz.targets.spec import TargetSpec

    for name in (*preload, script):
        if not Path(name).is_file():
            raise UsageError(f"{name}: no such file")
    spec = TargetSpec("emulator", chip).resolved()
    chip = spec.chip or emulator.CHIPS[0]
    print(
        f"gradfuzz: torch_npu on the emulator (posing as {chip}, not NPU hardware)", file=sys.stderr
    )
    if spec.remark:
        print(f"gradfuzz: {spec.remark}", file=sys.stderr)
    try:
        emulator.run_script(script, list(args), chip=chip, preload=preload)
    except emulator.EmulatorError as error:
        raise TargetError(f"the emulator cannot start: {error}") from None


@_commands.command(context_settings={"allow_interspersed_args": False})
@click.option("--out", type=_PATH, default="recording", metavar="DIR", help="default: recording")
@click.option("--target", default="auto", metavar="NAME", help="auto (default), npu, emulator, cpu")
@_with({"chip": options.TARGET["chip"], "op-file": options.COMMON["op-file"]})
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def record(script: str, args: tuple[str, ...], out: Path, **given: Any) -> None:
    """Run any Python script, and save the distinct calls that it makes as cases."""
    from gradfuzz.commands.record import record
    from gradfuzz.targets.spec import TargetSpec

    op_files = tuple(map(Path, given["op_file"]))
    target = TargetSpec(given["target"], given["chip"], op_files=op_files)
    sys.exit(record([script, *args], out, target))


class _Forgiving(io.FileIO):
    """Standard output that a closed pipe or terminal cannot turn into another exit status."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def main() -> None:
    keep_autoload_off()
    # A script that is run for the user keeps the output that it would have had.
    if (
        sys.stdout is sys.__stdout__
        and sys.stdout
        and not {"emulate", "record"} & set(sys.argv[1:2])
    ):
        raw, encoding = _Forgiving(sys.stdout.fileno(), "w", closefd=False), sys.stdout.encoding
        # A log in the C locale must not turn a report's "±" into a traceback.
        sys.stdout = io.TextIOWrapper(
            io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=True
        )
    try:
        sys.exit(_commands(prog_name="gradfuzz", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(2)
    except click.Abort:
        _fail(GradfuzzError("interrupted"))
    except Exception as error:
        # Status 1 means a finding, so nothing of our own may end in it.
        _fail(error if isinstance(error, GradfuzzError) else own_error(error))


def _fail(error: GradfuzzError) -> NoReturn:
    print(f"gradfuzz: {error}", file=sys.stderr)
    sys.exit(2 if isinstance(error, UsageError) else 3)
