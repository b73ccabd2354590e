"""A tensor subclass that carries an `Approx` through ordinary PyTorch code and its autograd.

It poses as a tensor of the case's dtype, so promotion and casts happen as they would on a device.
Each aten op it meets is one kernel: fp32 inside, rounded to the storage dtype at the end.
"""

from functools import cache
from typing import Any

import numpy as np

from gradfuzz.model.dtypes import FLOAT_INFO, Array, rounded
from gradfuzz.model.errors import UsageError
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.oracle import choices, foreach, mode
from gradfuzz.oracle.approx import Approx, RoundedOption
from gradfuzz.oracle.composites import COMPOSITES
from gradfuzz.oracle.contents import Contents, Layout, View, held, storage_name
from gradfuzz.oracle.movement import MOVEMENTS, VIEWS, adds_up, move
from gradfuzz.oracle.rules import RULES
from gradfuzz.oracle.rules.table import EXACT, FUSED, Like

__all__ = ["Contents", "Tracked", "UntrackableError", "held", "plain_array", "track"]

_FILLS = {"zeros": 0.0, "empty": 0.0, "empty_strided": 0.0, "ones": 1.0, "full": None}
# These round nothing, but jump with their operands. PyTorch's own kernel serves for exact ones.
_JUMPING = frozenset(
    {"_local_scalar_dense", "equal", "isin", "searchsorted", "bucketize", "frexp", "nextafter"}
    | {"allclose", "_unique2", "unique_dim", "unique_consecutive"}
)
_META = torch.device("meta")
# A view of this has no memory, and tells where PyTorch would put the elements of a real one.
_ROOM = torch.empty(2**60, dtype=torch.uint8, device=_META)
_WAY_OUT = (
    "Rewrite that step with elementwise arithmetic, comparisons, torch.where, sums or indexing "
    "(docs/extending.md lists what is supported)"
)


class UntrackableError(UsageError):
    """The reference used something whose error cannot be followed."""


class MadeFromNothingError(UntrackableError):
    """It wrote into a tensor such as `torch.zeros(3)`, which only `TrackingAll` can follow."""


class Tracked(Tensor):
    contents: Contents | View

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _dispatch(func, args, kwargs or {})


class TrackingAll(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Also tracks the float tensors that are made from nothing. It slows every op."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing is compiled here, and hiding from the compiler would take seconds to import it.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_plain = type(result) is Tensor and result.is_floating_point() and not result.is_meta
        if not is_plain or func._schema.is_mutable:
            return result
        exact = Approx(plain_array(result).copy())
        return track(Contents(exact, exact), result.dtype)


def track(contents: Contents | View, dtype: torch.dtype, *, requires_grad: bool = False) -> Tracked:
    """A view has its real strides, which decide whether `reshape` and `contiguous` copy it."""
    shape, strides, offset = (
        contents.layout if isinstance(contents, View) else (contents.result.shape, None, None)
    )
    tensor = Tensor._make_wrapper_subclass(
        Tracked, shape, strides, offset, dtype=dtype, requires_grad=requires_grad
    )
    tensor.contents = contents
    return tensor


def plain_array(tensor: Tensor) -> Array:
    """The values of a tensor that is not tracked, with floats as float64."""
    if tensor._is_zerotensor():
        # Forward mode's stand-in for a missing tangent has no memory.
        return np.zeros(tensor.shape)
    return (tensor.detach().double() if tensor.is_floating_point() else tensor).numpy()


@cache
def _describe(func: Any) -> tuple[str, bool]:
    """The op's name, and whether it writes to its first argument.

    The name includes the overload only if that has a composite of its own.
    """
    spelling, _, overload = func.name().partition("::")[2].partition(".")
    name, in_place = spelling.removesuffix("_"), spelling.endswith("_")
    if f"{name}.{overload}" in COMPOSITES:
        return f"{name}.{overload}", in_place
    return name, in_place


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, in_place = _describe(func)
    if "out" in kwargs:
        raise UntrackableError(f"the bound cannot follow {name}(out=...). Use the result instead")
    if name in ("detach", "alias"):
        return track(args[0].contents, args[0].dtype)
    if name.startswith(foreach.PREFIX):
        return foreach.for_each(name.removeprefix(foreach.PREFIX), args, kwargs, in_place=in_place)
    if name in VIEWS:
        return _viewed(func, args, kwargs, in_place=in_place)
    if name in RULES:
        dtype = args[0].dtype if in_place else kwargs.get("dtype") or _promoted(args)
        if RULES[name].roundings == EXACT:
            # No rounding of the result covers that of a whole number, such as a fill of -10000.
            args = _scalars_as_floats(func, args)
        if _is_pointwise(func):
            args = _integers_as_floats(args, dtype)
        results = _apply_rule(name, args, kwargs, dtype)
        position = RULES[name].dtype_of
        if position is not None and args[position].dtype != dtype:
            dtype = args[position].dtype
            results = held(results.result, dtype)
        result = _wrap(results, dtype)
    elif name in COMPOSITES:
        result = COMPOSITES[name](*args, **kwargs)
    elif name in MOVEMENTS:
        result = _moved(name, args, kwargs)
    elif name in ("clone", "_to_copy"):
        return _cast(args[0], kwargs.get("dtype") or args[0].dtype, kwargs.get("device"))
    elif (fill := name.removeprefix("new_").removesuffix("_like")) in _FILLS and fill != name:
        return _filled(name, _FILLS[fill], args, kwargs)
    elif name in ("is_same_size", "_has_same_storage_numel"):
        return args[0].shape == args[1].shape
    elif name == "_new_zeros_with_same_feature_meta":
        return _zeros_laid_out_like(args[1])
    elif name in _JUMPING and not in_place:
        return _on_exact_operands(func, args, kwargs)
    elif in_place and (functional := _out_of_place(func)):
        result = functional(*args, **kwargs)
    else:
        try:
            return _decomposed(func, args, kwargs)
        except MadeFromNothingError:
            with TrackingAll():  # type: ignore[no-untyped-call]
                return _decomposed(func, args, kwargs)
    return _overwrite(name, args[0], result) if in_place else result


def _viewed(func: Any, args: Any, kwargs: dict[str, Any], *, in_place: bool) -> Any:
    tensor, *options = args
    if func is torch.ops.aten.view.dtype:
        raise UntrackableError(f"the bound cannot follow a view as another dtype. {_WAY_OUT}")
    contents = tensor.contents
    whole = contents.whole if isinstance(contents, View) else contents
    try:
        cuts = func(_ROOM.as_strided(*Layout.of(tensor)), *options, **kwargs)
    except RuntimeError:
        # A kernel's result is contiguous here, but may have had strides that allow this view.
        whole = contents
        cuts = func(_ROOM.new_empty(tensor.shape), *options, **kwargs)
    if not isinstance(cuts, Tensor):
        return [track(View(whole, Layout.of(cut)), tensor.dtype) for cut in cuts]
    try:
        view = View(whole, Layout.of(cuts))
    except ValueError:
        raise UntrackableError("the bound cannot follow a view that leaves its tensor") from None
    if not in_place:
        return track(view, tensor.dtype)
    # As in the squeeze_ that ends a vector's matmul. A detached alias keeps the old shape.
    tensor.contents = view
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        tensor.as_strided_(*view.layout)
    return tensor


def _moved(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    # Only the ops that join a list promote. The others cast to their first operand's dtype.
    dtype = args[0].dtype if isinstance(args[0], Tensor) else _promoted(args)
    if name in ("cat", "stack"):
        args = [_integers_as_floats(args[0], dtype), *args[1:]]
    if "index_put" in name:
        name, args = "index_put", args[:4]
    operands = [_unwrap(arg, dtype) for arg in args]
    moved = move(name, getattr(torch.ops.aten, name), operands, kwargs, storage_name(dtype))
    if name in ("gather", "scatter", "scatter_add"):
        moved = choices.routed(moved, args[2].numpy(), gathers=name == "gather")
    return _wrap(_contents(moved, dtype, FUSED if adds_up(name, args) else EXACT), dtype)


def _cast(tensor: Tensor, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    if device == _META:
        # Autograd asks only what shape a product with its zero tensor has.
        return torch.empty(tensor.shape, dtype=dtype, device=_META)
    if dtype.is_complex:
        raise UntrackableError(f"the bound cannot follow complex numbers. {_WAY_OUT}")
    if dtype == torch.bool:
        return tensor != 0
    if not dtype.is_floating_point:
        return torch.tensor(_unwrap(tensor.trunc(), None).value).to(dtype)
    roundings = FUSED if dtype != tensor.dtype else EXACT
    return track(held(_unwrap(tensor, None), dtype, roundings), dtype)


def _zeros_laid_out_like(primal: Tensor) -> Tensor:
    """Forward mode wants a tangent with the strides of its primal."""
    contents = getattr(primal, "contents", None)
    if not isinstance(contents, View):
        return _filled("zeros_like", 0.0, (primal,), {})
    zeros = Approx(np.zeros(contents.whole.flat.shape))
    return track(View(Contents(zeros, zeros), contents.layout), primal.dtype)


def _on_exact_operands(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def plain(tensor: Tracked) -> Tensor:
        x = tensor.contents.onward
        if x.errors.any():
            raise UntrackableError(
                f"the bound cannot follow {_spoken(func)} where rounding may change the value. "
                f"{_WAY_OUT}"
            )
        return torch.tensor(x.value).to(tensor.dtype)

    def tracked(result: Any) -> Any:
        if not (isinstance(result, Tensor) and result.is_floating_point()):
            return result
        return _wrap(held(Approx(plain_array(result)), result.dtype, EXACT), result.dtype)

    results = func(*(plain(arg) if type(arg) is Tracked else arg for arg in args), **kwargs)
    return tuple(map(tracked, results)) if isinstance(results, tuple) else tracked(results)


@cache
def _out_of_place(func: Any) -> Any:
    """The op that takes the same arguments as this one but returns its result, if there is one."""

    def names(op: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in op._schema.arguments]

    packet = getattr(torch.ops.aten, _describe(func)[0], None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return next((op for op in overloads if names(op) == names(func)), None)


@cache
def _scalar_positions(func: Any) -> list[int]:
    """Where the op takes a number to compute with, rather than an axis or a size."""
    types = [str(argument.type) for argument in func._schema.arguments]
    return [place for place, name in enumerate(types) if name in ("number", "Optional[number]")]


def _scalars_as_floats(func: Any, args: Any) -> list[Any]:
    converted = list(args)
    for place in _scalar_positions(func):
        if place < len(args) and type(args[place]) is int:
            converted[place] = float(args[place])
    return converted


@cache
def _is_pointwise(func: Any) -> bool:
    return torch.Tag.pointwise in func.tags


def _integers_as_floats(args: Any, dtype: torch.dtype) -> list[Any]:
    """An integer tensor that is promoted may be rounded to `dtype` before it is used."""
    converted = list(args)
    for place, arg in enumerate(args):
        if type(arg) is Tensor and arg.dtype in (torch.int16, torch.int32, torch.int64):
            value = arg.numpy().astype(np.float64)
            error = np.asarray(np.abs(rounded(value, storage_name(dtype)) - value))
            x = Approx(value, error if error.any() else None)
            converted[place] = track(Contents(x, x), dtype)
    return converted


def _apply_rule(name: str, args: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
    rule = RULES[name]
    working = None if rule.exact_options else dtype
    options = {key: _unwrap(arg, working) for key, arg in kwargs.items()}
    if rule.wants_tensor:
        is_contiguous = not isinstance(args[0], Tensor) or args[0].is_contiguous()
        options["like"] = Like(storage_name(dtype), is_contiguous)
    try:
        results = rule.apply(*(_unwrap(arg, working) for arg in args), **options)
    except NotImplementedError as error:
        raise UntrackableError(f"the bound cannot follow {name} {error}. {_WAY_OUT}") from None
    how = mode.current.get()
    return _contents(results, dtype, EXACT if how.fused or how.each_step else rule.roundings)


def _contents(results: Any, dtype: torch.dtype, roundings: int) -> Any:
    if isinstance(results, Approx):
        return held(results, dtype, roundings)
    if isinstance(results, (list, tuple)):
        return type(results)(_contents(result, dtype, roundings) for result in results)
    return results


def _wrap(results: Any, dtype: torch.dtype) -> Any:
    if isinstance(results, Contents):
        return track(results, dtype)
    if isinstance(results, (list, tuple)):
        return type(results)(_wrap(result, dtype) for result in results)
    if results is None:
        return None
    return torch.from_numpy(np.require(results, requirements=["C", "W"]))


def _overwrite(name: str, tensor: Tensor, result: Tensor) -> Tensor:
    result = result if result.dtype == tensor.dtype else result.to(tensor.dtype)
    if not tensor.is_floating_point():
        return tensor.copy_(result)
    if not isinstance(tensor, Tracked):
        raise MadeFromNothingError(
            f"the bound cannot follow {name.partition('.')[0]}_ into a tensor that was made "
            "outside the reference. Make it inside, or use an out-of-place op"
        )
    if isinstance(result, Tracked):
        tensor.contents.write(Contents(result.contents.result, result.contents.onward))
    else:
        tensor.contents.write(held(Approx(plain_array(result).copy()), tensor.dtype, EXACT))
    return tensor


def _promoted(args: Any) -> torch.dtype:
    """PyTorch's promotion among floats: 0-D tensors count only when there are no others."""
    tensors = _floats(args)
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) > 1:
        dtypes = {tensor.dtype for tensor in tensors if tensor.dim()} or dtypes
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _floats(args: Any) -> list[Tensor]:
    found = []
    for arg in args:
        kind = type(arg)
        if kind is Tracked or (kind is Tensor and arg.is_floating_point()):
            found.append(arg)
        elif kind is list or kind is tuple:
            found += _floats(arg)
    return found


def _unwrap(arg: Any, dtype: torch.dtype | None) -> Any:
    """An argument as a rule wants it, for a kernel that works in `dtype`."""
    if arg is None or type(arg) in (int, bool):
        return arg
    if type(arg) is Tracked:
        x = arg.contents.onward
        narrowed = dtype is not None and dtype.itemsize == 2 and arg.dtype != dtype
        if dtype is None or not narrowed or mode.current.get().fused:
            return x
        return held(x, dtype).onward
    if isinstance(arg, Tensor):
        return Approx(plain_array(arg)) if arg.is_floating_point() else arg.numpy()
    if isinstance(arg, list | tuple):
        return [_unwrap(item, dtype) for item in arg]
    if isinstance(arg, float) and dtype is not None and arg != 1:
        how = mode.current.get()
        if how.each_constant:
            return how.each_constant(Approx(np.array(arg)))
        return _scalar(arg, torch.float32 if how.fused and not how.lossy else dtype)
    return arg


def _scalar(number: float, dtype: torch.dtype) -> Approx:
    """A kernel may hold a float argument in fp32 or, short of over- and underflow, in its dtype."""
    name = storage_name(dtype)
    value = np.array(number)
    error = abs(float(rounded(value, name)) - number)
    error = min(error, abs(number) * FLOAT_INFO[name].roundoff)
    return RoundedOption(value, np.array(error) if error > 0 else None)


def _filled(name: str, fill: float | None, args: Any, kwargs: dict[str, Any]) -> Tensor:
    shape = tuple(args[1] if name.startswith("new_") else args[0].shape)
    dtype, fill = kwargs.get("dtype") or args[0].dtype, args[-1] if fill is None else fill
    if not dtype.is_floating_point:
        return torch.full(shape, fill, dtype=dtype)
    x = _scalar(float(fill), dtype).expand(shape)
    return track(Contents(x, x), dtype)


def _decomposed(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    from torch._decomp import decomposition_table

    # Inside a decomposition, composite ops such as `to` arrive whole.
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if func.namespace == "aten" and func in decomposition_table:
        try:
            return decomposition_table[func](*args, **kwargs)
        except UntrackableError as error:
            if "prims::" not in str(error):
                raise
    raise UntrackableError(f"the bound cannot follow {_spoken(func)}. {_WAY_OUT}")


def _spoken(func: Any) -> str:
    name: str = func.name() if func.namespace != "aten" else _describe(func)[0]
    return ".item(), or a branch on a tensor's value," if name == "_local_scalar_dense" else name
