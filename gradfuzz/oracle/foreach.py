"""The `_foreach_` ops, which optimizers use on a card: an ordinary op for each of many tensors."""

from typing import Any

from gradfuzz.model.pytorch import Tensor, torch

PREFIX = "_foreach_"
# Their methods take the last argument by name only.
_WITH_A_FACTOR = ("addcmul", "addcdiv")
_FACTORS_PLACE = 3


def for_each(
    name: str, args: Any, kwargs: dict[str, Any], *, in_place: bool
) -> list[Tensor] | None:
    """`name` is without the prefix, and without the underscore of an op in place."""
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    results = []
    for place in range(count):
        own = [arg[place] if isinstance(arg, list | tuple) else arg for arg in args]
        options = dict(kwargs)
        if name in _WITH_A_FACTOR and len(own) > _FACTORS_PLACE:
            factor = own.pop()
            options["value"] = factor[place].item() if isinstance(factor, Tensor) else factor
        result = _one(name, own, options)
        results.append(own[0].copy_(result) if in_place else result)
    return None if in_place else results


def _one(name: str, args: list[Any], options: dict[str, Any]) -> Any:
    if name == "norm":
        return torch.linalg.vector_norm(*args, **options)
    if name == "copy":
        return args[1].to(args[0].dtype).expand_as(args[0]).clone()
    if name == "zero":
        return torch.zeros_like(args[0])
    # Unlike `maximum` and `minimum`, these also take a number.
    name = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(name, name)
    if not hasattr(torch, name):
        raise NotImplementedError(f"the bound cannot follow {PREFIX}{name}")
    return getattr(torch, name)(*args, **options)
