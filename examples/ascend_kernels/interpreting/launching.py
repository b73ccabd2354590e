"""Turns the interpreter on, and hands kernels the types that compiled code would have."""

import ast
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_convert_others = interpreter._implicit_cvt


def interpret_every_kernel() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    _interpret_standard_library()
    _patch_language_for_good()
    interpreter._implicit_cvt = _convert_argument
    interpreter.counted = _counted
    interpreter.FunctionRewriter.ast_transformer = _TensorCounters()


def _interpret_standard_library() -> None:
    """torch may have imported Triton already, and `tl.sum` and the like then want a compiler."""
    # One each, since a reduction is recognised by the identity of its combining function.
    interpreted = functools.cache(interpreter.InterpretedFunction)
    modules = [module for name, module in sys.modules.items() if name.startswith("triton.language")]
    for owner in (*modules, tl.tensor):
        for name, function in list(vars(owner).items()):
            if isinstance(function, JITFunction):
                new = interpreted(function.fn)
                setattr(owner, name, _method(new) if owner is tl.tensor else new)


def _method(function: Callable[..., object]) -> Callable[..., object]:
    return lambda *arguments, **named: function(*arguments, **named)


def _patch_language_for_good() -> None:
    """The interpreter patches `tl` anew for each call, which is most of its time. It also misses
    whatever a module has imported by name, such as `rsqrt`."""
    # It patches what a function sees: `tl` from here, and `tl.core` from the standard library.
    interpreter._patch_lang(_patch_language_for_good)
    interpreter._patch_lang(tl.sum.fn)
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    # The check only computes: its assertion is off outside debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _scalar(value: float, dtype: tl.dtype) -> tl.tensor:
    data = np.array([value], interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


def _convert_argument(argument: object) -> object:
    """A compiled kernel gets a float as an fp32 scalar; the interpreter leaves it a Python one."""
    if isinstance(argument, float):
        return _scalar(argument, tl.float32)
    return _convert_others(argument)


def _counted(*bounds: object, step: object = None, **hints: object) -> Iterator[tl.tensor]:
    """A compiled loop's counter is a tensor, as wide as its widest bound."""
    bounds += () if step is None else (step,)
    is_wide = any(getattr(bound, "dtype", None) == tl.int64 for bound in bounds)
    return (_scalar(count, tl.int64 if is_wide else tl.int32) for count in range(*bounds))


class _TensorCounters(interpreter.ASTTransformer):
    def visit_For(self, node: ast.For) -> ast.AST:
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func) in ("range", "tl.range"):
            # A kernel sees the names of the interpreter's module.
            node.iter.func = ast.Name("counted", ast.Load())
        return self.generic_visit(node)
