"""The Python side of the package, which a real one has in a C++ extension."""

import ctypes
from pathlib import Path

import torch

_cann = ctypes.CDLL("libopapi.so")
_cann.aclCreateTensor.restype = ctypes.c_void_p
_cann.aclGetRecentErrMsg.restype = ctypes.c_char_p
_own = ctypes.CDLL(str(Path(__file__).parent / "vendors/toys/op_api/lib/libcust_opapi.so"))
_CODES = {torch.float32: 0, torch.float16: 1}


def _described(tensor):
    def sizes(values):
        return (ctypes.c_int64 * len(values))(*values)

    storage, number = tensor.untyped_storage(), ctypes.c_int64
    view = sizes(tensor.shape), number(tensor.ndim), _CODES[tensor.dtype], sizes(tensor.stride())
    whole = sizes([storage.nbytes() // tensor.itemsize]), number(1), number(storage.data_ptr())
    return ctypes.c_void_p(_cann.aclCreateTensor(*view, number(tensor.storage_offset()), 2, *whole))


def call(op, x, factor=2.0, careless=False):
    y = x.new_empty(x.shape)
    if _own[f"aclnn{op}"](_described(x), ctypes.c_float(factor), careless, _described(y)):
        raise RuntimeError(f"call aclnn{op} failed, detail:{_cann.aclGetRecentErrMsg().decode()}")
    return y


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, careless):
        return call("Scale", x.contiguous(), careless=careless)

    @staticmethod
    def backward(ctx, grad):
        return call("Scale", grad.contiguous()), None


def double(x, careless):
    return _Double.apply(x, careless)
