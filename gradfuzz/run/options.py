"""The options of a run, declared once for the command line and for pytest.

The pytest plugin imports this in every suite, so it imports nothing.
"""

# name: (metavar or None for a flag, whether it repeats, help)
OptionTable = dict[str, tuple[str | None, bool, str]]

TARGET: OptionTable = {
    "target": ("NAME", False, "auto (default), npu[:N], emulator, cpu, decomp, inductor, cuda..."),
    "chip": ("NAME", False, "the chip that the emulator poses as"),
    "jit": (None, False, "turn Ascend's JIT compile mode on"),
    "preload": ("FILE", True, "a Python file to run in every worker once the target has started"),
}
COMMON: OptionTable = {
    **TARGET,
    "timeout": ("SECONDS", False, "how long one case may take before it counts as a hang"),
    "out": ("DIR", False, "where findings and reports go (default: findings)"),
    "op-file": ("FILE", True, "a Python file that declares your own ops"),
    "corpus": ("DIR", True, "a corpus folder of your own, added to the shipped one"),
    "known": ("FILE", True, "a known-issue file of your own, added to the shipped one"),
    "imprecise": (
        "warn|fail",
        False,
        "what an imprecise result is; default: warn on npu, else fail",
    ),
    "no-known": (None, False, "ignore all known issues, and report those bugs as new"),
}
SEARCH: OptionTable = {
    "ops": ("A,B", False, "op names, or family:loss, :softmax, :glu, :relu, :unpool"),
    "cases": ("N", False, "cases per op"),
    "time": ("8h", False, "time for the whole run, such as 90s, 20m or 1h30m"),
    "seed": ("N", False, "with --cases, repeats a run"),
    "max-elements": ("N", False, "the most elements in any one tensor"),
    "workers": ("N", False, "parallel workers, one per card"),
}
REPLAY: OptionTable = {"large": (None, False, "also replay the cases that are marked large")}

# Seconds for the whole run, by Hypothesis profile. Without one, a run has `QUICK_CASES` per op.
PROFILES = {"npu": 150, "nightly": 8 * 3600}
QUICK_CASES = 100
