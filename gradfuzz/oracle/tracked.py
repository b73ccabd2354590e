"""A tensor subclass that carries an `Approx` through ordinary PyTorch code and its autograd.

It poses as a tensor of the case's dtype, so promotion and casts happen as they would on a device.
Each aten op it meets is one kernel: fp32 inside, rounded to the storage dtype at the end.
"""

from functools import cache, lru_cache
from typing import Any

import numpy as np

from gradfuzz.model.dtypes import FLOAT_INFO, Array, rounded
from gradfuzz.model.errors import UsageError
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.oracle import choices, mode
from gradfuzz.oracle.approx import Approx, PartOfSum, RoundedOption, stored
from gradfuzz.oracle.composites import COMPOSITES
from gradfuzz.oracle.movement import ACCUMULATING, MOVEMENTS, VIEWS, move
from gradfuzz.oracle.rules import RULES
from gradfuzz.oracle.rules.table import EXACT, FUSED

_NAMES = {getattr(torch, name): name for name in FLOAT_INFO}
_FILLS = {"zeros": 0.0, "empty": 0.0, "empty_strided": 0.0, "ones": 1.0, "full": None}
_META = torch.device("meta")
_WAY_OUT = (
    "Rewrite that step with elementwise arithmetic, comparisons, torch.where, sums or indexing "
    "(docs/own-ops.md lists what is supported)"
)


class UntrackableError(UsageError):
    """The reference used something whose error cannot be followed."""


class Contents:
    """What a tensor holds, shared with its detached aliases."""

    __slots__ = ("onward", "result", "writes")

    def __init__(self, result: Approx, onward: Approx) -> None:
        self.result = result
        # What later ops get. Where `result` overflows its dtype, nothing is known of that.
        self.onward = onward
        self.writes = 0


class Tracked(Tensor):
    contents: Contents
    # For a view: what it was cut from, and how often that had been written to by then.
    origin: tuple[Contents, int] | None = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _dispatch(func, args, kwargs or {})


def track(contents: Contents, dtype: torch.dtype, *, requires_grad: bool = False) -> Tracked:
    tensor = Tensor._make_wrapper_subclass(
        Tracked, contents.result.shape, dtype=dtype, requires_grad=requires_grad
    )
    tensor.contents = contents
    return tensor


def held(x: Approx, dtype: torch.dtype, roundings: int = FUSED) -> Contents:
    """`x` as the result of a kernel that writes `dtype`."""
    name = _NAMES.get(dtype, "float32")
    if name == "float32" or roundings == EXACT:
        return Contents(x, x)
    how = mode.current.get()
    if rounding := how.each_step or how.each_result:
        x = rounding(x)
        return Contents(x, x)
    times = x.times if type(x) is PartOfSum else 1
    x, peak = stored(x, name, roundings)
    if peak * times <= FLOAT_INFO[name].largest:
        return Contents(x, x)
    reach = (np.abs(x.value) + x.errors) * times
    overflows = np.isfinite(x.value) & (reach > FLOAT_INFO[name].largest)
    return Contents(x, Approx(x.value, np.where(overflows, np.inf, x.errors)))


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
        alias = track(args[0].contents, args[0].dtype)
        alias.origin = args[0].origin
        return alias
    if name in RULES:
        dtype = args[0].dtype if in_place else kwargs.get("dtype") or _promoted(args)
        if RULES[name].roundings == EXACT:
            # No rounding of the result covers that of a whole number, such as a fill of -10000.
            args = _scalars_as_floats(func, args)
        results = _apply_rule(name, args, kwargs, dtype)
        position = RULES[name].dtype_of
        if position is not None and args[position].dtype != dtype:
            dtype = args[position].dtype
            results = held(results.result, dtype)
    elif name in COMPOSITES:
        result = COMPOSITES[name](*args, **kwargs)
        return _overwrite(name, args[0], result.contents) if in_place else result
    elif name in MOVEMENTS:
        # Only the ops that join a list promote. The others cast to their first operand's dtype.
        dtype = args[0].dtype if isinstance(args[0], Tensor) else _promoted(args)
        kernel = getattr(torch.ops.aten, "index_put" if "index_put" in name else name)
        if "index_put" in name:
            args = args[:4]
        moved = move(name, kernel, [_unwrap(arg, dtype) for arg in args], kwargs)
        if name in ("gather", "scatter", "scatter_add"):
            moved = choices.routed(moved, args[2].numpy(), gathers=name == "gather")
        results = _contents(moved, dtype, FUSED if name in ACCUMULATING else EXACT)
    elif name in ("clone", "_to_copy"):
        dtype = kwargs.get("dtype") or args[0].dtype
        if kwargs.get("device") == _META:
            # Autograd asks only what shape a product with its zero tensor has.
            return torch.empty(args[0].shape, dtype=dtype, device=_META)
        if not dtype.is_floating_point:
            return torch.tensor(_unwrap(args[0], None).value).to(dtype)
        results = _contents(
            _unwrap(args[0], None), dtype, FUSED if dtype != args[0].dtype else EXACT
        )
    elif (fill := name.removeprefix("new_").removesuffix("_like")) in _FILLS and fill != name:
        return _filled(name, _FILLS[fill], args, kwargs)
    elif name in ("is_same_size", "_has_same_storage_numel"):
        return args[0].shape == args[1].shape
    elif name == "_new_zeros_with_same_feature_meta":
        return _filled("new_zeros", 0.0, (args[0], args[1].shape), {"dtype": args[1].dtype})
    else:
        return _decomposed(func, args, kwargs)
    if in_place:
        return _overwrite(name, args[0], results)
    origin = (
        (args[0].origin or (args[0].contents, args[0].contents.writes)) if name in VIEWS else None
    )
    return _wrap(results, dtype, origin)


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


def _apply_rule(name: str, args: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
    rule = RULES[name]
    working = None if rule.exact_options else dtype
    try:
        results = rule.apply(
            *(_unwrap(arg, working) for arg in args),
            **{key: _unwrap(arg, working) for key, arg in kwargs.items()},
        )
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


def _wrap(results: Any, dtype: torch.dtype, origin: tuple[Contents, int] | None) -> Any:
    if isinstance(results, Contents):
        tensor = track(results, dtype)
        tensor.origin = origin
        return tensor
    if isinstance(results, (list, tuple)):
        return type(results)(_wrap(result, dtype, origin) for result in results)
    if results is None:
        return None
    return torch.from_numpy(np.require(results, requirements=["C", "W"]))


def _overwrite(name: str, tensor: Tensor, contents: Contents) -> Tensor:
    if not isinstance(tensor, Tracked) or tensor.origin is not None:
        raise UntrackableError(
            f"the bound cannot follow {name.partition('.')[0]}_ into a slice, a view or a tensor "
            "made from nothing. Build the result with torch.where, torch.cat or another "
            "out-of-place op"
        )
    tensor.contents.writes += 1
    if name in VIEWS:
        # As in the squeeze_ that ends a vector's matmul. A detached alias keeps the old shape.
        tensor.contents, shape = contents, contents.result.shape
        with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
            tensor.as_strided_(shape, torch.empty(shape, device=_META).stride())
    else:
        tensor.contents.result, tensor.contents.onward = contents.result, contents.onward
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
        if arg.origin is not None and arg.origin[0].writes != arg.origin[1]:
            raise UntrackableError(
                "the bound cannot follow a view that is used after its base was changed in place. "
                "Use an out-of-place op there"
            )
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


@lru_cache(maxsize=256)
def _scalar(number: float, dtype: torch.dtype) -> Approx:
    """A kernel may hold a float argument in fp32 or, short of over- and underflow, in its dtype."""
    name = _NAMES.get(dtype, "float32")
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
    name = func.name() if func.namespace != "aten" else _describe(func)[0]
    if name == "_local_scalar_dense":
        name = ".item(), or a branch on a tensor's value"
    raise UntrackableError(f"the bound cannot follow {name}. {_WAY_OUT}")
