"""How much memory this process could still take without being killed for it."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

# By version of cgroups: the files of the limit and of the use, and the part of the use that is a
# cache of files, which gives way.
_V2 = ("memory.max", "memory.current", "inactive_file")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def available_bytes(root: Path = Path("/")) -> int:
    """The least of what the machine has free and what each enclosing cgroup has left."""
    # psutil tells of the whole machine, even in a container, so the cgroups are read here.
    free = psutil.virtual_memory().available
    return max(0, min([free, *_left_in_cgroups(root)]))


def _left_in_cgroups(root: Path) -> Iterator[int]:
    memberships = []
    with contextlib.suppress(OSError):
        memberships = re.findall(
            r"(?m)^\d+:([\w,]*):/(.*)$", (root / "proc/self/cgroup").read_text()
        )
    for controllers, group in memberships:
        if controllers and "memory" not in controllers.split(","):
            continue
        limit, use, cache = _V1 if controllers else _V2
        # In a container, the top of the hierarchy is the container's own group.
        for enclosing in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / enclosing
            # A group without a limit says "max", which is no number.
            with contextlib.suppress(OSError, ValueError):
                left = int((folder / limit).read_text()) - int((folder / use).read_text())
                yield left + _statistic(folder, cache)


def _statistic(folder: Path, name: str) -> int:
    with contextlib.suppress(OSError):
        if found := re.search(rf"(?m)^{name} (\d+)$", (folder / "memory.stat").read_text()):
            return int(found[1])
    return 0
