"""What users wrote for the first release, and what it wrote for them, still works.

Nothing in format1/ may be rewritten. Only the op file's path in the script was made relative.
"""

import shutil
from pathlib import Path

FORMAT_1 = Path(__file__).parent / "format1"
SCRIPT, CASE = "silu-087d9e0c.py.txt", "silu-087d9e0c.json"


def test_a_saved_script_fails_until_the_kernel_is_mended(here):
    shutil.copytree(FORMAT_1, here.folder, dirs_exist_ok=True)
    assert "AssertionError: x.grad[] is 0.73" in here.python(SCRIPT).output
    here.write("kernels.py", (FORMAT_1 / "kernels.py").read_text().replace(".detach()", ""))
    assert here.python(SCRIPT).output == "passes\n"


def test_an_own_op_wins_over_a_newer_built_in_op_of_its_name(here):
    shutil.copytree(FORMAT_1, here.folder, dirs_exist_ok=True)
    done = here.gradfuzz(f"replay {CASE} --target cpu --op-file kernels.py")
    assert (done.status, f"{CASE}: still fails" in done.output) == (1, True)


def test_an_old_summary_is_a_baseline_and_an_old_known_issue_holds(here):
    shutil.copytree(FORMAT_1, here.folder / "old")
    here.plant("""
        if func is aten.glu_backward.default:
            import torch_npu
            if int(torch_npu.get_npu_format(args[1])) == 29:
                return run() * 0
    """)
    done = here.gradfuzz(
        "run --target emulator --ops glu --cases 40 --max-elements 99 --seed 1 --preload fault.py"
        " --properties gradients --against old --known old/known.toml"
    )
    assert (done.status, [f["status"] for f in done.summary["findings"]][-1]) == (0, "known")
