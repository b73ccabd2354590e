"""How many of ops-nn's own activation, loss and norm cases `run --like` compares.

    python -m benchmarks.cann_cases CHECKOUT

It reads every case. Of those whose op PyTorch or torch_npu exposes, it runs a random sample as they
are written. Their licence keeps them in your checkout, so none is stored here.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from random import Random

from gradfuzz.model.case import GRADIENTS
from gradfuzz.recording.cann.files import add_case, case_lists_in, cases_in
from gradfuzz.recording.cann.written import BadCase, WrittenCase
from gradfuzz.recording.collector import Collector
from gradfuzz.reports.model import calls_left_out
from gradfuzz.run.model_calls import UNINFORMATIVE
from gradfuzz.run.plan import Plan
from gradfuzz.run.recorder import Recorder
from gradfuzz.run.session import conduct
from gradfuzz.run.settings import Settings
from gradfuzz.store.summary import Summary

FAMILIES = ("activation", "loss", "norm")
# PyTorch has no function that computes these, and op-plugin's source launches none of them. Some
# are one step of an op that graph mode splits up.
NOT_EXPOSED = {
    *("aclnnAdaLayerNorm", "aclnnChamferDistanceBackward", "aclnnFatreluMul", "aclnnSquaredRelu"),
    *("aclnnGroupNormSiluQuant", "aclnnGroupNormSiluV2", "aclnnSituGlu", "aclnnSituGluGrad"),
    *("aclnnLpNormUpdate", "lp_norm_update", "aclnnSwigluGroup", "swiglu_group", "mvnv2"),
    *("add_layer_norm_quant", "bn_training_update_v2", "bn_training_update_v3", "in_infer_v2"),
    *("chamfer_distance", "cross_entropy_sum_exp_and_index_logit", "in_training_update_grad"),
    *("l2_loss", "l2_normalize_grad", "relu_grad_v2", "softmax_grad_ext"),
    "sparse_softmax_cross_entropy_with_logits",
}

Placed = tuple[Path, WrittenCase | BadCase]


def _run(sample: list[Placed], given: dict[str, object]) -> Summary:
    collector = Collector()
    for number, (path, case) in enumerate(sample):
        add_case(case, path, number, collector)
    plan = Plan.of(Settings.parse({**given, "like": sample[0][0], "cases": 1}))
    plan.recording = replace(collector.recording(), is_written=True)
    plan.search({op: [GRADIENTS] for op in plan.chosen_ops()})
    return conduct(plan, Recorder(plan), gateways=[], nursery=None, progress=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--sample", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--target", default="emulator")
    parser.add_argument("--max-elements", type=int, help="a larger case counts as not compared")
    parser.add_argument("--out", type=Path, help="keep the run's reports here")
    options = parser.parse_args()

    folders = [options.checkout / family for family in FAMILIES]
    files = [file for folder in folders for file in case_lists_in(folder, outside=set())]
    cases: list[Placed] = [(file, case) for file in files for case in cases_in(file)]
    exposed = [each for each in cases if getattr(each[1], "name", None) not in NOT_EXPOSED]
    if not exposed:
        parser.error(f"{options.checkout} has no case under {', '.join(FAMILIES)}")
    sample = Random(options.seed).sample(exposed, min(options.sample, len(exposed)))
    with tempfile.TemporaryDirectory() as folder:
        given = {name: getattr(options, name) for name in ("target", "seed", "max_elements")}
        summary = _run(sample, {**given, "out": options.out or folder})

    assert summary.model is not None
    print(f"{len(cases):,} cases in {len(files)} files, {len(exposed):,} of an op that is exposed.")
    print(f"Compared on {summary.target.label}: {summary.model.compared} of {len(sample)} sampled.")
    weak = sum(left.calls for left in summary.model.left_out if left.reason == UNINFORMATIVE)
    print(f"Another {weak} ran and passed, but are not counted, since zeros would pass too.")
    print("\n".join(f"Left out: {line}" for line in calls_left_out(summary)))
    print("\n".join(f"New finding: {finding.title}" for finding in summary.new_findings))


if __name__ == "__main__":
    main()
