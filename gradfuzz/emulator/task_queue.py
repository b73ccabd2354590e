"""Letting torch_npu's task queue run kernels that are written in Python.

The queue's thread needs the GIL for each kernel. A thread that waits for the queue lets go of the
GIL only if the process has made an aclop call, since on a card only CANN's compiler needs it.
"""

import contextlib
import importlib
import os
import warnings
from pathlib import Path
from typing import Any

# What torch_npu calls the thread that takes launches off the queue.
_QUEUES_THREAD = "acl_thread"


def prepare_task_queue(torch_npu: Any) -> None:
    """Until the device is first used, a script or a worker may still turn the queue on."""
    torch_npu.npu._lazy_call(lambda: _make_an_aclop_call(torch_npu))


def wait_for_task_queue() -> None:
    """Until every launch that came before has run. In the queue's own thread, they all have."""
    if not _blocks() and Path("/proc/thread-self/comm").read_text().strip() != _QUEUES_THREAD:
        importlib.import_module("torch_npu").npu.synchronize()


def _blocks() -> bool:
    return os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1"


def _make_an_aclop_call(torch_npu: Any) -> None:
    if _blocks():
        return
    import torch

    # A failed launch would end the queue, and this stream bypasses it.
    unqueued = torch_npu.npu.stream(torch_npu.npu.SyncLaunchStream())
    # The attempt is enough, even on a chip that refuses it. Its warnings are not the user's.
    with unqueued, contextlib.suppress(RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logits = torch.ones(1, 2).to("npu")
        torch_npu.npu_softmax_cross_entropy_with_logits(logits, logits)
