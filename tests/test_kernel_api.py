"""The Ascend C API and its checks, on the small kernels in ascend_c/."""

import re
from pathlib import Path

import numpy as np
import pytest

from gradfuzz.emulator.errors import NotEmulated
from gradfuzz.emulator.packages import kernel
from gradfuzz.emulator.packages.package import ELEMENT_TYPES, Kernel, Parameter
from gradfuzz.emulator.packages.tiling import Tiling

FOLDER = Path(__file__).with_name("ascend_c")
HEADERS = [FOLDER / name for name in ("memory.h", "faults.h", "sound.h")]
NAMES = [name for path in HEADERS for name in re.findall(r"(?m)^void (\w+)", path.read_text())]
X = np.arange(128, dtype=np.float32)
UNTOUCHED = -7
WORKSPACE_BYTES = 2**24 + 64
LARGEST, SMALLEST = 2.0**31, -(2.0**31)


def kernel_of(folder, body):
    source = folder / "kernels" / "test_kernel.cpp"
    source.parent.mkdir()
    includes = "".join(f'#include "{path}"\n' for path in HEADERS)
    source.write_text(
        f"{includes}void test_kernel(GM_ADDR x, GM_ADDR out, GM_ADDR workspace, GM_ADDR tiling)"
        f"{{\nMemory m(x, out, workspace);\n{body}}}\n"
    )
    x, out = (Parameter(name, ("float32",)) for name in ("x", "out"))
    return Kernel("TestKernel", source, "test_kernel", (x,), (out,), ())


def launch(compiled, key=0, blocks=2):
    x, out = X.copy(), np.full(128, UNTOUCHED, np.float32)
    buffers = [
        kernel.Buffer(address=array.ctypes.data, bytes=array.nbytes, name=name)
        for name, array in ((b"x", x), (b"out", out))
    ]
    tiling = Tiling(key, blocks, WORKSPACE_BYTES, b"", None)
    return out, kernel.run(compiled, (ELEMENT_TYPES["float32"],) * 2, [], tiling, buffers)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """All the kernels are compiled as one, whose tiling key chooses among them."""
    body = "".join(f"if (TILING_KEY_IS({key})) {name}(m);\n" for key, name in enumerate(NAMES))
    compiled = kernel_of(tmp_path_factory.mktemp("package"), body)
    return lambda name, **options: launch(compiled, NAMES.index(name), **options)


def blamed_place(name):
    lines = (FOLDER / "faults.h").read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"// blame: {name}"))
    return f"faults.h:{number}"


@pytest.mark.parametrize(
    ("name", "kind", "core", "words"),
    [
        (
            "write_past_tensor",
            "writes_past_tensor",
            1,
            "64 bytes at byte 480 of out, which has 512",
        ),
        ("write_before_tensor", "writes_past_tensor", 0, "at byte -4 of out"),
        ("misalign", "misaligned", 1, "Muls has an operand at byte 12"),
        ("allocate_past_ub", "overflows_local", 1, "196640 bytes"),
        ("run_off_ub", "overflows_local", 0, "of the UB"),
        ("take_from_empty_queue", "misuses_queue", 0, "empty"),
        ("never_free", "misuses_queue", 0, "none of the queue's 2 buffers"),
        ("overfill_queue", "misuses_queue", 0, "overfilled"),
        ("spin_without_calls", "never_ends", 1, "still running"),
        ("count_with_narrow_integer", "never_ends", 0, "still running"),
        ("skip_barrier", "never_ends", 1, "core 0, which has ended"),
        ("wait_for_unset_flag", "never_ends", 0, "never set"),
        ("index_by_unwritten", "reads_unwritten", 0, "make it fail: SetValue writes"),
        ("add_past_tensor", "writes_past_tensor", 0, "at byte 496 of out"),
        ("follow_stray_pointer", "crashes", 0, "bad pointer"),
    ],
)
def test_a_fault_has_its_kind_line_and_core(run, name, kind, core, words):
    (fault,) = run(name)[1].faults
    assert (fault.kind, fault.place, fault.core) == (kind, blamed_place(name), core)
    assert words in fault.message


@pytest.mark.parametrize(
    ("name", "kind", "words", "if_clean"),
    [
        ("spill_into_next_buffer", "overflows_local", "of a local buffer of 512", 5),
        ("clear_by_multiplying", "reads_unwritten", "Muls reads local memory", 0),
        ("branch_on_unwritten", "reads_unwritten", "reads local memory", 0),
        ("add_into_fresh_workspace", "reads_unwritten", "reads workspace", 0),
        ("sum_past_tensor", "reads_past_tensor", "at byte 496 of x", X[124:].sum()),
    ],
)
def test_doubtful_bytes_that_reach_an_output_poison_it(run, name, kind, words, if_clean):
    out, problems = run(name)
    (suspicion,) = problems.suspicions
    assert (suspicion.kind, suspicion.place, suspicion.core) == (kind, blamed_place(name), 0)
    assert re.search(f"{words}.*, and out depends on those bytes", suspicion.message)
    assert out[0] not in (if_clean, UNTOUCHED)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("double_through_queues", 2 * X),
        ("drop_what_is_doubtful", 2 * X[120:]),
        ("round_count_down", X[:8]),
        ("pad_rows", [1, 2, 3, *[1] * 5, 5, 6, 7, *[5] * 5, -1, 1, 2, 3, *[-1] * 4]),
        ("unpad_rows", [0, 1, 2, UNTOUCHED, 16, 17, 18]),
        (
            "stride_and_mask",
            [0, -1, 4, *[-1] * 5, 16, *[-1] * 7, 8, -1, 12, *[-1] * 5, 24, *[-1] * 7],
        ),
        ("count_by_mask", X + (X < 70)),
        ("compare_and_select", np.where(X < 70, X, -1)),
        ("gather", X[1::4][::-1]),
        (
            "round_in_each_mode",
            [
                value
                for near in (
                    [-2, 0, 2, 2, 3],
                    [-3, -1, 1, 2, 2],
                    [-2, 0, 2, 3, 3],
                    [-3, -1, 2, 3, 3],
                    [-2, 0, 1, 2, 2],
                )
                for value in (*near, LARGEST, SMALLEST, 0)
            ],
        ),
        (
            "round_to_halves",
            2048 + np.r_[0, 0, 2, 4, 4, 4, 6, 8, X[:8] // 2 * 2, np.tile(X[1:9] // 2 * 2, 2)],
        ),
        ("reduce", [3, 195, 7, 15, 99, 8, 10, 12, 14, 16]),
        ("broadcast", np.r_[X[:2].repeat(4), X[:8].repeat(8)]),
        ("sort", np.r_[X[31::-1], X[31::-1] + 100]),
        ("add_after_barrier", 100 + 2 * X[:8]),
        ("add_zeros_past_tensor", np.r_[[UNTOUCHED] * 125, UNTOUCHED + 2 * X[1:4]]),
        ("poll_for_another_core", [7, 8]),
    ],
)
def test_a_sound_kernel_writes_its_result_and_no_more(run, name, start):
    out, problems = run(name)
    assert problems.faults == problems.gaps == problems.suspicions == []
    assert out.tolist() == [*start, *[UNTOUCHED] * (len(out) - len(start))]


def test_a_member_that_is_never_set_poisons_the_output(run):
    out, problems = run("add_to_unset_member")
    (suspicion,) = problems.suspicions
    assert (suspicion.kind, suspicion.place) == ("reads_unwritten", "faults.h:0")
    assert np.isnan(out[0])


def test_doubtful_bytes_that_reach_no_output_are_warnings(run):
    kinds = {warning.kind for warning in run("drop_what_is_doubtful")[1].warnings}
    assert kinds == {"reads_past_tensor", "reads_unwritten", "overflows_local"}
    assert run("double_through_queues")[1].warnings == []


def test_a_barrier_takes_as_many_blocks_as_there_are_cores(run):
    out, problems = run("add_after_barrier", blocks=40)
    assert (problems.faults, out[1]) == ([], 140)
    (fault,) = run("add_after_barrier", blocks=41)[1].faults
    assert fault.kind == "never_ends"


def test_more_blocks_than_cores_all_run(run):
    out, problems = run("add_without_barrier", blocks=1000)
    assert (problems.faults, out[1]) == ([], 1000 + UNTOUCHED)


def test_an_api_that_we_lack_is_named(tmp_path):
    with pytest.raises(NotEmulated, match="'Mmad' was not declared"):
        launch(kernel_of(tmp_path, "Mmad(m.a, m.b, m.c);\n"))
