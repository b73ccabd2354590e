"""What only fla needs under the interpreter. The preload, interpreter.py, runs this."""

import importlib

from fla import utils

# Besides its backend, this selects fla's Ascend forms of the expm1 and softplus that kernels call.
# Its other modules copy the flag as they are imported.
utils.IS_NPU = utils.hardware.IS_NPU = True

# This takes seconds, which would otherwise count against the first case's timeout.
importlib.import_module("fla_kernels")
