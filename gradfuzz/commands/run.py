"""`gradfuzz run`."""

import sys
from collections.abc import Mapping
from typing import Any

from gradfuzz.catalog import select_properties
from gradfuzz.model.errors import UsageError
from gradfuzz.reports.terminal import closing_lines
from gradfuzz.run.plan import Plan
from gradfuzz.run.recorder import Recorder
from gradfuzz.run.session import conduct
from gradfuzz.run.settings import Settings
from gradfuzz.store.exit_status import exit_status_of
from gradfuzz.store.summary import Summary
from gradfuzz.targets.nursery import Nursery


def run(given: Mapping[str, Any], gateways: list[str], nursery: Nursery | None) -> int:
    settings = Settings.parse(given)
    if gateways and settings.workers > 1:
        raise UsageError("--tx lists the workers already: add --tx 'N*popen' in place of --workers")
    plan = Plan.of(settings)
    properties = [property.name for property in select_properties(settings.properties)]
    plan.search(dict.fromkeys(plan.chosen_ops(), properties))
    plan.replay_own_corpus()
    heading = settings.heading()
    recorder = Recorder(plan)
    print(f"gradfuzz: {heading}", flush=True)
    summary = conduct(plan, recorder, gateways=gateways, nursery=nursery, progress=sys.stdout)
    return conclude(summary, recorder, verbose=bool(given.get("verbose")))


def conclude(summary: Summary, recorder: Recorder, *, verbose: bool) -> int:
    changes = recorder.changes(summary)
    lines = closing_lines(
        summary, recorder.folder, with_findings=True, changes=changes, verbose=verbose
    )
    print("\n".join(lines))
    return exit_status_of(summary).status
