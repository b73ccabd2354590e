"""What an op's own strategy tells about arguments that a recorded call leaves open."""

from functools import lru_cache

from gradfuzz.model.calling import argument_name
from gradfuzz.model.errors import UsageError
from gradfuzz.model.op import Arguments, Op
from gradfuzz.strategies.seeded import Seeded
from gradfuzz.strategies.specs import TensorSpec

_DRAWS = 100


@lru_cache(maxsize=256)
def examples_of(op: Op) -> list[Arguments]:
    """The same in every run."""
    seeded = Seeded()
    try:
        drawn = [seeded.run(lambda draw: draw(op.arguments), seed) for seed in range(_DRAWS)]
    except Exception as error:
        raise UsageError(f"op {op.name!r}: drawing its arguments raised {error!r}") from None
    return [arguments for arguments in drawn if arguments is not None]


def declared_specs(op: Op, operand_name: str, *, is_float: bool) -> list[TensorSpec]:
    """How the op's strategy describes that operand, in each example that has it."""
    drawn = [example.get(argument_name(operand_name)) for example in examples_of(op)]
    specs = [s for item in drawn for s in (item if isinstance(item, list | tuple) else [item])]
    return [spec for spec in specs if isinstance(spec, TensorSpec) and spec.is_float == is_float]
