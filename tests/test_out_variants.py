"""`out_variants` and `rejects_invalid`, in this process, against planted faults."""

from dataclasses import replace

import pytest
from fake_target import Card

from gradfuzz.model.pytorch import torch
from gradfuzz.model.steps import BoundCall, Place
from gradfuzz.properties.buffers import IntoBuffers, out_overload
from gradfuzz.properties.test_out_variants import into_buffers

aten = torch.ops.aten


def resized(out, result):
    return out if out.shape == result.shape else out.resize_(result.shape)


def healthy(result, out):
    resized(out, result).copy_(result)


def ignores_strides(result, out):
    resized(out, result).as_strided((result.numel(),), (1,)).copy_(result.flatten())


def ignores_offset(result, out):
    healthy(result, out)
    out.as_strided(out.shape, out.stride(), 0).copy_(result)


def does_not_resize(result, out):
    if out.numel():
        out.copy_(result)


def takes_a_new_storage(result, out):
    out.set_(result)


@pytest.fixture
def plant(monkeypatch):
    """Makes `silu.out` store its result with the given function."""

    def plant(store):
        def overload(self, out):
            store(aten.silu(self), out)

        overload.name, overload._schema = aten.silu.out.name, aten.silu.out._schema
        planted = {(aten.silu.default, public): overload for public in (False, True)}
        monkeypatch.setattr(IntoBuffers, "overloads", planted)

    return plant


def complaints(buffer, place=None, in_place=False):
    x = torch.arange(6.0).reshape(2, 3).requires_grad_()
    call = BoundCall(
        lambda given: aten.silu(given["x"]), {"x": x}, {"output": x.detach()}, place or Place("cpu")
    )
    results = list(
        into_buffers(call, buffer, public=False, in_place=in_place, aten=True, blame=True)
    )
    assert [list(named) for named in results] == [["output"], ["x.grad"]]
    return " ".join(message for _, message in call.complaints)


@pytest.mark.parametrize(
    ("store", "expected"),
    [
        (healthy, {}),
        (ignores_strides, {"transposed": "silu.out gave", "stepped": "wrote outside"}),
        (ignores_offset, {"offset": "wrote outside"}),
        (does_not_resize, {"empty": "shape (0,), not (2, 3)"}),
        (takes_a_new_storage, {"stepped": "cut it off", "offset": "cut it off"}),
    ],
)
def test_each_fault_shows_in_its_own_buffers_alone(plant, store, expected):
    plant(store)
    for buffer in ("dense", "transposed", "stepped", "offset", "empty"):
        said = complaints(buffer)
        assert expected[buffer] in said if buffer in expected else not said, buffer


class Labelling(Place):
    """Formats are labels on CPU tensors."""

    def upload(self, host, format=-1):
        tensor = host.clone()
        tensor.label = max(format, 0)
        return tensor

    def format_of(self, tensor):
        return getattr(tensor, "label", 3 if tensor.is_leaf and tensor.requires_grad else 0)


def test_a_lost_format_is_complained_of(plant):
    def untiles(result, out):
        out.copy_(result).label = 0

    assert not complaints("format 29", Labelling("cpu"))
    assert "3 became 0" in complaints("dense", Labelling("cpu"), in_place=True)
    plant(untiles)
    assert "made format 29 into 0" in complaints("format 29", Labelling("cpu"))


def test_public_functions_are_reached_too():
    assert out_overload(aten._softmax.default, public=False) is aten._softmax.out
    assert out_overload(aten._softmax.default, public=True) is aten.softmax.int_out
    assert out_overload(aten.nll_loss_forward.default, public=True) is aten.nll_loss.out
    assert out_overload(aten.silu.default, public=True) is aten.silu.out
    assert out_overload(aten.mul.Tensor, public=True) is None


def test_one_fault_is_one_finding_that_names_its_buffers(plant, tmp_path):
    plant(ignores_strides)
    status, summary = Card().run(tmp_path, "silu", properties="out_variants", cases=30)
    (finding,) = summary.findings
    assert (status, finding.kind) == (1, "violation")
    assert {"stepped"} <= set(finding.symptom.needs.options["buffer"]) <= {"stepped", "transposed"}


def test_a_small_error_in_a_buffer_is_held_to_the_bound(plant, tmp_path):
    plant(lambda result, out: healthy(result * 1.01, out))
    given = {"properties": "out_variants", "dtypes": "float32", "cases": 4}
    status, summary = Card().run(tmp_path, "silu", **given)
    assert (status, [f.kind for f in summary.findings]) == (1, ["wrong-value"])


def test_a_missing_check_is_found(tmp_path):
    given = {"properties": "rejects_invalid", "dtypes": "float32", "cases": 16}
    assert Card().run(tmp_path / "healthy", "glu", **given)[0] == 0
    card = Card({"glu": lambda case, reply, worker: replace(reply, failures=[])})
    status, summary = card.run(tmp_path / "lax", "glu", **given)
    found = sorted(
        (finding.kind, finding.result) for finding in summary.findings if finding.fails_the_run
    )
    assert (status, found) == (1, [("accepts-invalid", "dim"), ("accepts-invalid", "shape")])
