"""How many of OpInfo's differentiable entries a target compares: `python -m benchmarks.opinfo cpu`.

A run counts by op, and one op can have several entries, such as `max` along a dim and of two
tensors. Here an entry counts if one of a few of its own samples is compared, as it is and in fp32.
An entry of a declared op counts if one of that op's plain cases is.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from random import Random

from benchmarks.workers import checker_on
from gradfuzz.catalog import find_op
from gradfuzz.engine.check import Checker
from gradfuzz.engine.purposes import EXPERIMENT
from gradfuzz.model import formats
from gradfuzz.model.opinfo import differentiable_entries, function_of
from gradfuzz.recording.opinfo import samples_of
from gradfuzz.recording.seen import UnusableCallError
from gradfuzz.store.summary import COMPARED

_SAMPLES_TRIED = 24


def outcomes_of(checker: Checker, entry: object) -> Iterator[str]:
    function = function_of(entry)
    if function is None:
        yield "sparse, or no function of that name"
        return
    op = find_op(function.name)
    if op.is_declared:
        plain = checker.source_of(op.name).plain("float32", formats.BASE)
        makers = [lambda draft=draft: draft.case for draft in plain]
    else:
        samples = samples_of(op, entry)
        makers = Random(0).sample(samples, min(len(samples), _SAMPLES_TRIED))
    for make_case in makers:
        try:
            yield checker.check(make_case(), EXPERIMENT).outcome
        except UnusableCallError:
            yield "no sample can be a case"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    entries_by_outcome = defaultdict(list)
    with checker_on(parser.parse_args().target) as checker:
        for entry in differentiable_entries():
            outcome = "no sample"
            for outcome in outcomes_of(checker, entry):
                if outcome in COMPARED:
                    break
            label = "compared" if outcome in COMPARED else outcome
            entries_by_outcome[label].append(entry.full_name)
    compared = entries_by_outcome.pop("compared", [])
    print(f"{len(compared)} of {len(differentiable_entries())} entries compared")
    for outcome, names in entries_by_outcome.items():
        print(f"{outcome} ({len(names)}): {', '.join(names)}")


if __name__ == "__main__":
    main()
