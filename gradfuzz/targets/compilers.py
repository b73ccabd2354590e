"""The `decomp` and `inductor` targets: other implementations that ship inside PyTorch."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from gradfuzz.model.calling import arguments_of
from gradfuzz.model.case import Option
from gradfuzz.model.errors import TargetError
from gradfuzz.model.op import Function, Op
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.targets.adapter import Adapter
from gradfuzz.targets.decomposing import Decomposing
from gradfuzz.targets.messages import Reply
from gradfuzz.targets.spec import TargetInfo


class DecompAdapter(Adapter):
    def start(self) -> TargetInfo:
        info = super().start()
        # Entered for good, so that a mode from --preload sits above it and sees whole ops.
        self._mode = Decomposing()  # type: ignore[no-untyped-call]
        self._mode.__enter__()  # type: ignore[no-untyped-call]
        return info

    @contextmanager
    def computing(self) -> Iterator[None]:
        self._mode.active = True
        try:
            yield
        finally:
            self._mode.active = False


def _traced(function: Function, positional: list[Tensor], keywords: dict[str, Any]) -> Any:
    return function(*positional, **keywords), torch.compiler.is_compiling()


class InductorAdapter(Adapter):
    def start(self) -> TargetInfo:
        self.scratch.parent.mkdir(mode=0o700, exist_ok=True)
        # A killed compilation can leave a truncated library, so the cache is not the user's.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self.scratch / "inductor")
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        # A hit in this cache would skip `_compile_graph`, and with it the search for eager kernels.
        os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
        self._signature: object = None
        self._eager_kernel: str | None = None
        self._compiled = torch.compile(_traced, fullgraph=True, dynamic=True, backend=self._backend)
        return super().start()

    def warm_up(self) -> None:
        super().warm_up()
        try:
            self.forward(torch.neg, {"input": torch.ones(2)}, {})
        except RuntimeError as error:
            raise TargetError(
                f"inductor cannot compile: {self.describe(error)}. It needs a C++ compiler, and "
                "neither TORCHDYNAMO_DISABLE nor a dispatch mode from --preload"
            ) from None

    def forward(
        self, function: Function, tensors: Mapping[str, Tensor], options: Mapping[str, Option]
    ) -> Any:
        if any(isinstance(tensor, torch._subclasses.FakeTensor) for tensor in tensors.values()):
            # Compiled code cannot take them. They are what the compiler traces the function with.
            return super().forward(function, tensors, options)
        layouts = [(t.shape, t.stride(), t.dtype, t.requires_grad) for t in tensors.values()]
        if (signature := (function, layouts, dict(options))) != self._signature:
            # Starting afresh keeps clear of the recompile limit, and of earlier cases' guards.
            torch.compiler.reset()
            self._signature, self._eager_kernel = signature, None
        output, compiled = self._compiled(function, *arguments_of(function, tensors, options))
        if not compiled:
            raise RuntimeError("torch.compile ran the function eagerly")
        return output

    def _backend(self, graph: Any, inputs: Any) -> Any:
        from torch._inductor.compile_fx import compile_fx

        return compile_fx(graph, inputs, inner_compile=self._compile_graph)

    def _compile_graph(self, graph: Any, *args: Any, **kwargs: Any) -> Any:
        from torch._inductor.compile_fx import compile_fx_inner
        from torch._inductor.lowering import fallbacks, lowerings

        for node in graph.graph.nodes:
            is_kernel = getattr(node.target, "namespace", None) == "aten"
            if is_kernel and (node.target in fallbacks or node.target not in lowerings):
                self._eager_kernel = node.target.name()
        return compile_fx_inner(graph, *args, **kwargs)

    def classify(self, error: Exception, reply: Reply) -> None:
        super().classify(error, reply)
        if isinstance(error, torch._dynamo.exc.Unsupported) or "eagerly" in str(error):
            reply.excuse, reply.refusal = "unsupported", "stated"

    def fallback(self, op: Op, printed: str) -> str | None:
        return self._eager_kernel
