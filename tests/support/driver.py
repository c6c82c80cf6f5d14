"""A GPU that is not here. Call `install` before any kernel is planned, outside the interpreter.

Calls take CPU tensors and the paths that they would take on that GPU. For NVIDIA's, Triton's own C
launcher then runs against `libcuda.c`, which reports what it is given.
"""

import ctypes
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastweight.runtime import backends, device, unstable

STREAM = 0x5EED0
_TYPES = {"u64": ctypes.c_uint64, "u32": ctypes.c_uint32, "f32": ctypes.c_float}
_LISTENER = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_uint), ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p)
)


class Launch(NamedTuple):
    kernel: str
    binary: str  # Triton's hash
    grid: tuple[int, ...]
    stream: int
    numbers: tuple[float, ...]
    pointers: tuple[int, ...]  # the last two are Triton's scratch memory


def replace(original, replacement):
    """In every module of the library that has it, and so in those that import it later."""
    for name, module in list(sys.modules.items()):
        if name.startswith("fastweight") and vars(module).get(original.__name__) is original:
            setattr(module, original.__name__, replacement)


class Library:
    """`launches` lists what the driver was asked to run, while it listens."""

    def __init__(self):
        self._folder, self._kernels, self.launches = tempfile.TemporaryDirectory(), {}, []
        path, source = (
            Path(self._folder.name, "libcuda.so.1"),
            Path(__file__).with_name("libcuda.c"),
        )
        flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"
        subprocess.run(["cc", *flags, source, "-o", path], check=True)
        os.environ["TRITON_LIBCUDA_PATH"] = self._folder.name
        self._library, self._listener = ctypes.CDLL(path, ctypes.RTLD_GLOBAL), _LISTENER(self._note)
        triton.knobs.runtime.kernel_load_end_hook.add(self._loaded)

    def listen(self, enabled=True):
        self._library.listen(self._listener if enabled else None)

    def _loaded(self, module, function, name, files, binary):
        ptx = next(Path(x).read_text() for x in files.values() if x.endswith(".ptx"))
        entry = ptx[ptx.index(".entry") :].partition(")")[0]
        self._kernels[function] = name, binary, re.findall(r"\.param \.(\w+)( \.ptr)?", entry)

    def _note(self, config, function, parameters):
        name, binary, kinds = self._kernels[function]
        values = [], []
        for index, (kind, is_pointer) in enumerate(kinds):
            values[bool(is_pointer)].append(_TYPES[kind].from_address(parameters[index]).value)
        grid, stream = tuple(config[:3]), config[8]  # of a CUlaunchConfig
        self.launches.append(Launch(name, binary, grid, stream, *map(tuple, values)))


class _Compiler:
    """As much of Triton's driver as compiling needs."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return STREAM

    def get_current_target(self):
        return self.target


def install(name="sm_90", launches=True):
    """Returns the `Library`, unless the kernels are only to be compiled."""
    target, library, kinds = device.TARGETS[name], None, (_Compiler,)
    if launches:
        from triton.backends.nvidia.driver import CudaDriver

        library, kinds = Library(), (_Compiler, CudaDriver)
    driver = type("Driver", kinds, {})()
    for method in "get_current_device", "get_current_stream":  # which torch's would hide
        vars(driver).pop(method, None)
    driver.target = GPUTarget(target.vendor, target.arch, 64 if target.vendor == "hip" else 32)
    triton.runtime.driver.set_active(driver)

    def kernel_backends(requested, *first, original=backends.kernel_backends):
        return original(
            ("hopper" if name == "sm_90" else "triton") if requested == "auto" else requested,
            *first,
        )

    replace(device.target_of, lambda _: target)
    replace(device.multiprocessors_of, lambda _: 132)
    backends.kernel_backends, backends._triton_obstacle = kernel_backends, lambda _: None
    unstable.current_stream = lambda _: STREAM
    torch.set_num_threads(1)
    return library
