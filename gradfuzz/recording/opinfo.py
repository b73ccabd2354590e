"""OpInfo's sample calls as cases, which are the seeds for undeclared ops."""

import contextlib
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

from gradfuzz.model.case import Case
from gradfuzz.model.op import Op
from gradfuzz.model.opinfo import entries_by_op
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.torch_functions import TorchFunction
from gradfuzz.recording.arguments import seen_call
from gradfuzz.recording.binding import named_arguments
from gradfuzz.recording.cases import case_of
from gradfuzz.recording.seen import UnusableCallError
from gradfuzz.recording.tensors import layout

# As large as an edit makes a small seed. A few samples have millions, whose bounds take minutes.
_MOST_ELEMENTS = 2**18


def entries_for(op: Op) -> list[Any]:
    """The op's own, or else those of its last name: `torch.det` has `torch.linalg.det`'s."""
    entries = entries_by_op()
    alike = (each for name, each in entries.items() if name.endswith(f"_{op.name}"))
    namesakes = (each for each in alike if each[0].name.endswith(f".{op.name}"))
    return entries.get(op.name) or next(namesakes, [])


def samples_of(op: Op, entry: Any) -> list[partial[Case]]:
    """A function for each sample, which makes its case or raises `UnusableCallError`.

    An entry may have thousands, and a run uses few.
    """
    with _quietly():
        samples = list(entry.sample_inputs("cpu", torch.float32, requires_grad=True))
    return [partial(_case_of_sample, op, entry, sample) for sample in samples]


def _case_of_sample(op: Op, entry: Any, sample: Any) -> Case:
    function = op.reference
    assert isinstance(function, TorchFunction)
    args, kwargs = (sample.input, *sample.args), dict(sample.kwargs)
    if function.last_name.startswith("fractional_max_pool"):
        kwargs["_random_samples"] = _places_of_windows(function, sample.input)
    # A case holds no code, so a triplet loss gets its default distance.
    kwargs.pop("distance_function", None)
    try:
        with _quietly(), _Catching(function.last_name, function.aten_name) as caught:
            returned = entry.op(*args, **kwargs)
        if entry.op is not function.function and caught.arguments:
            # The entry's own function may put the arguments in another order.
            args, kwargs = caught.arguments
        with torch.enable_grad():
            call = seen_call(op.name, args, kwargs)
        results = returned if isinstance(returned, tuple | list) else [returned]
        for index, output in enumerate(each for each in results if isinstance(each, Tensor)):
            call.outputs[index] = layout(output.detach().contiguous())
            if output.requires_grad:
                call.upstreams[index] = call.outputs[index]
    except (RuntimeError, TypeError) as error:
        raise UnusableCallError(f"its tensors could not be read ({type(error).__name__})") from None
    case = case_of(op, named_arguments(function, call.args, call.kwargs), call)
    if case.elements > _MOST_ELEMENTS:
        raise UnusableCallError(f"it has more than {_MOST_ELEMENTS:,} elements")
    return case


def _places_of_windows(pool: TorchFunction, input: Tensor) -> Tensor:
    """Left to itself, a fractional pool draws these, and does not tell what it drew."""
    rank = 2 if "2d" in pool.last_name else 3
    shape = (1, *input.shape[:-rank])[-2:]
    return torch.rand((*shape, rank), generator=torch.Generator().manual_seed(0))


class _Catching(torch.overrides.TorchFunctionMode):
    """Keeps the arguments of the first call of a function by one of those names."""

    def __init__(self, *names: str) -> None:
        self._names = names
        self.arguments: tuple[Any, dict[str, Any]] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").removesuffix(".default")
        if self.arguments is None and name in self._names:
            self.arguments = args, kwargs or {}
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        yield
