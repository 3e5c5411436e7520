"""The little of CuPy that the tests use, on the double of the CUDA driver.

As in CuPy, memory that an array no longer needs is free in the order of the stream that made it.
"""

import ctypes
import threading
import types
from ctypes import byref, c_size_t, c_void_p

import numpy as np

_driver = ctypes.CDLL("libcuda.so.1")
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_current = threading.local()


def _call(name, *arguments):
    _driver.cuCtxPushCurrent_v2(c_void_p(1 + Device.id))
    assert getattr(_driver, name)(*arguments) == 0
    _driver.cuCtxPopCurrent_v2(byref(c_void_p()))


def _made(name, *arguments):
    handle = c_void_p()
    _call(name, byref(handle), *arguments)
    return handle.value


def _copy(to, source, size):
    _call("cuMemcpyAsync", c_void_p(to), c_void_p(source), c_size_t(size), _stream()._handle)


class Device:
    id = 0

    def __init__(self, index):
        self.id = index

    def use(self):
        Device.id = self.id

    def __enter__(self):
        self._before, Device.id = Device.id, self.id

    def __exit__(self, *_):
        Device.id = self._before


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr = _made("cuStreamCreateWithPriority", 1, 0) if non_blocking else 0
        self._handle = c_void_p(self.ptr)

    def __enter__(self):
        self._before, _current.stream = _stream(), self
        return self

    def __exit__(self, *_):
        _current.stream = self._before

    def synchronize(self):
        _call("cuStreamSynchronize", self._handle)

    def begin_capture(self):
        _call("cuStreamBeginCapture_v2", self._handle, 0)

    def end_capture(self):
        graph = c_void_p()
        _call("cuStreamEndCapture", self._handle, byref(graph))
        return _Graph(graph)


class _Graph:
    def __init__(self, graph):
        self._handle = c_void_p(_made("cuGraphInstantiateWithFlags", graph, c_size_t(0)))
        _call("cuGraphDestroy", graph)

    def launch(self):
        _call("cuGraphLaunch", self._handle, _stream()._handle)

    def __del__(self):
        _call("cuGraphExecDestroy", self._handle)


def _stream(_device=None):
    return getattr(_current, "stream", None) or Stream()


cuda = types.SimpleNamespace(Device=Device, Stream=Stream, get_current_stream=_stream)


class _Allocation:
    def __init__(self, size):
        self._stream = _stream()
        self._address = _made("cuMemAllocAsync", c_size_t(size), self._stream._handle)
        self.__array_interface__ = {
            "data": (self._address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }

    def __del__(self):
        _call("cuMemFreeAsync", c_void_p(self._address), self._stream._handle)


class ndarray:
    def __init__(self, layout, device):
        """`layout` is a NumPy array at the GPU's address, whose elements must not be touched."""
        self._layout, self.device = layout, device
        self.shape, self.dtype, self.size = layout.shape, layout.dtype, layout.size

    def __repr__(self):
        return f"<{self.dtype}{list(self.shape)} on the double>"

    @property
    def T(self):
        return ndarray(self._layout.T, self.device)

    def __getitem__(self, index):
        return ndarray(self._layout[(*np.index_exp[index], ...)], self.device)

    def __setitem__(self, index, source):
        to, source = (self if index is ... else self[index])._layout, source._layout
        assert (to.shape, to.dtype) == (source.shape, source.dtype)
        if to.flags.c_contiguous and source.flags.c_contiguous:
            return _copy(to.ctypes.data, source.ctypes.data, to.nbytes)
        for place in np.ndindex(to.shape):
            _copy(to[(*place, ...)].ctypes.data, source[(*place, ...)].ctypes.data, to.itemsize)

    def copy(self, order="C"):
        result = empty(self.shape, self.dtype)
        result[...] = self
        return result

    def __reduce__(self):
        """As CuPy's, it goes through the host, and arrives on the current GPU."""
        return asarray, (self.get(),)

    def get(self):
        packed, result = empty(self.shape, self.dtype), np.empty(self.shape, self.dtype)
        packed[...] = self
        pinned = _made("cuMemHostAlloc", c_size_t(result.nbytes), 0)
        _copy(pinned, packed._layout.ctypes.data, result.nbytes)
        _stream().synchronize()
        ctypes.memmove(result.ctypes.data, pinned, result.nbytes)
        _driver.double_release(c_void_p(pinned))
        return result

    def __dlpack_device__(self):
        return 2, self.device.id

    def __dlpack__(self, *, stream):
        assert stream == (_stream().ptr or 1)
        is_bfloat = self.dtype.name == "bfloat16"
        capsule = (self._layout.view(np.uint16) if is_bfloat else self._layout).__dlpack__()
        tensor = _capsule_pointer(capsule, b"dltensor")
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        if is_bfloat:
            ctypes.c_uint8.from_address(tensor + 20).value = 4
        return capsule


def empty(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return ndarray(np.asarray(_Allocation(size)).view(dtype).reshape(shape), Device(Device.id))


def asarray(values):
    values = np.array(values, order="C")
    result = empty(values.shape, values.dtype)
    pinned = _made("cuMemHostAlloc", c_size_t(values.nbytes), 0)
    ctypes.memmove(pinned, values.ctypes.data, values.nbytes)
    _copy(result._layout.ctypes.data, pinned, values.nbytes)
    _stream().synchronize()
    _driver.double_release(c_void_p(pinned))
    return result
