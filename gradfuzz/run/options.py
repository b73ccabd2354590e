"""The options of a run, declared once for the command line and for pytest.

The pytest plugin imports this in every suite, so it imports nothing.
"""

# name: (metavar or None for a flag, whether it repeats, help)
OptionTable = dict[str, tuple[str | None, bool, str]]

TARGET: OptionTable = {
    "target": ("NAME", False, "auto (default), npu[:N], emulator, cpu, decomp, inductor, cuda..."),
    "chip": ("NAME", False, "the chip that the emulator poses as"),
    "jit": (None, False, "turn Ascend's JIT compile mode on"),
    "no-jit": (None, False, "turn it off, on chips where it is on by default"),
    "preload": ("FILE", True, "a Python file to run in every worker once the target has started"),
}
COMMON: OptionTable = {
    **TARGET,
    "timeout": ("SECONDS", False, "how long one case may take before it counts as a hang"),
    "out": ("DIR", False, "where findings and reports go (default: findings)"),
    "op-file": ("FILE", True, "a Python file that declares your own ops or properties"),
    "corpus": ("DIR", True, "a corpus folder of your own"),
    "known": ("FILE", True, "a known-issue file of your own, added to the shipped one"),
    "imprecise": (
        "warn|fail",
        False,
        "what an imprecise result is; default: warn on npu, else fail",
    ),
    "no-known": (None, False, "ignore all known issues, and report their failures as new"),
    "risky": (None, False, "on hardware, also run what could fault a card, such as bad labels"),
}
SEARCH: OptionTable = {
    "ops": ("A,B", False, "op names, PyTorch's too, or family:NAME; `gradfuzz ops` lists both"),
    "properties": ("A,B", False, "the properties to check (default: all that apply)"),
    "dtypes": ("A,B", False, "generate only these, such as fp16,bf16"),
    "formats": ("0,29", False, "generate only these storage formats; 0 is the base formats"),
    "shape": ("4096x1024", True, "the shape of each op's first tensor"),
    "like": ("PATH", False, "a recording, an msprobe dump.json, an ATK or TTK file, or a folder"),
    "min-coverage": (
        "PERCENT",
        False,
        "under --like, the share of the calls that must be compared (default: 90)",
    ),
    "against": (
        "DIR",
        False,
        "an earlier run: retest its findings, and fail on what it could test",
    ),
    "cases": ("N", False, "cases per op"),
    "time": ("8h", False, "time for the whole run, such as 90s, 20m or 1h30m"),
    "seed": ("N", False, "with --cases, repeats a run"),
    "max-elements": ("N", False, "the most elements in any one tensor"),
    "workers": ("N|auto", False, "parallel workers, spread over the cards"),
}
REPLAY: OptionTable = {"large": (None, False, "also replay the cases that are marked large")}
FUZZ_OPTIONS = COMMON | SEARCH | REPLAY

# Seconds for the whole run, by Hypothesis profile. Without one, a run has `QUICK_CASES` per op.
PROFILES = {"npu": 150, "nightly": 8 * 3600}
QUICK_CASES = 100
