"""Runs that are narrowed to a user's dtypes, formats, shapes and model."""

import pytest
from test_dumps import entry, tensor, text_of

ONE_CALL_IS_WRONG = """
    if func is aten._softmax_backward_data.default and args[0].shape == (7, 53, 11):
        return run() * (2 if args[2] == 1 else 1)
"""
MODEL = """
    import torch
    import torch.nn.functional as F

    x = torch.randn(7, 53, 11, requires_grad=True)
    (F.softmax(x, dim=1) * F.softmax(x, dim=2)).sum().backward()
"""


def compared(op):
    return {(c["dtype"], c["format"]) for c in op["cells"] if c["outcomes"].get("passed")}


@pytest.mark.parametrize("source", ["dump.json", "recording"])
def test_a_fault_at_one_recorded_shape_and_option_is_found(here, source):
    if source == "recording":
        here.gradfuzz(f"record --target cpu {here.write('model.py', MODEL)}")
    else:
        x = tensor([7, 53, 11])
        calls = {f"Functional.softmax.{dim}.forward": entry(x, x, dim=dim) for dim in (1, 2)}
        here.write(source, text_of({**calls, "NPU.npu_new.0.forward": entry(x, x, x)}))
    here.plant(ONE_CALL_IS_WRONG)
    done = here.gradfuzz(f"run --target cpu --like {source} --cases 8 --seed 1 --preload fault.py")
    (finding,) = done.new
    case = done.case(finding)
    assert (case["operands"][0]["shape"], case["options"]["dim"] % 3) == ([7, 53, 11], 1)
    assert ("1 call (NPU.npu_new): no op has this name" in done.output) == (source == "dump.json")


def test_a_run_keeps_to_the_dtypes_formats_and_shape_asked_for(here):
    here.plant("""
        if func is aten.threshold_backward.default and args[0].shape != (3, 20):
            raise RuntimeError("another shape")
    """)
    done = here.gradfuzz(
        "run --target emulator --ops relu --dtypes fp16 --formats 29 --shape 3x20 --cases 20"
        " --properties gradients --seed 1 --preload fault.py"
    )
    assert (done.status, compared(done.op("relu"))) == (0, {("float16", 29)})


def test_an_op_can_support_format_29_alone(here):
    here.write(
        "ops.py",
        """
        import gradfuzz

        def tiled_relu(x, inplace):
            import torch_npu
            assert int(torch_npu.get_npu_format(x)) == 29
            return x.relu()

        gradfuzz.implements("relu", tiled_relu, name="tiled", formats=[29], base_formats=False,
                            dtypes=["float16"], where=lambda arguments: not arguments["inplace"])
        """,
    )
    done = here.gradfuzz("run --target emulator --op-file ops.py --cases 40 --max-elements 999")
    assert (done.status, compared(done.op("tiled"))) == (0, {("float16", 29)}), done.output
