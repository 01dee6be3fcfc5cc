"""Inductor's entry point, what tells whether it can run, and storing what it has built."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import importlib.machinery
import inspect
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from accelshim._torch_private import lazy

NAMES = {
    "Bundle": "torch._dynamo.aot_compile_types:BundledAOTAutogradSerializableCallable",
    "CpuKernels": "torch._inductor.codecache:CppPythonBindingsCodeCache",
    "TracingContext": "torch._guards:TracingContext",
    "aot_config": "torch._functorch.config",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "counters": "torch._dynamo.utils:counters",
    "find_fake_mode": "torch._guards:detect_fake_mode",
    "has_triton": "torch.utils._triton:has_triton",
    "inductor_config": "torch._inductor.config",
    "inductor_cpp_compiler": "torch._inductor.cpp_builder:get_cpp_compiler",
    "tracing": "torch._guards:tracing",
}

__getattr__ = _get = lazy(globals(), NAMES)

_Kernel = Callable[[], Any]  # waits for a CPU kernel's build, and gives its Python function
_lock = threading.RLock()


@dataclasses.dataclass
class Built:
    """Inductor's function for a graph, and the CPU kernels that it asked for, by a digest of their source."""

    function: Any
    kernels: dict[str, _Kernel]

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


def graphs_from_cache() -> int:
    """How many graphs Inductor has found in its own cache, in this process."""
    return _get("counters")["inductor"]["fxgraph_cache_hit"]


def settings() -> dict[str, Any]:
    """Those of Inductor's settings that decide its code."""
    return _get("inductor_config").save_config_portable()


def build(graph: torch.fx.GraphModule, fakes: Sequence[Any], settings: Mapping[str, Any]) -> Built:
    """What Inductor assumes of the sizes joins the guards of the trace that `fakes` come from."""
    context = _get("TracingContext").try_get() or _get("TracingContext")(_get("find_fake_mode")(fakes))
    with _get("tracing")(context), _get("aot_config").patch(bundled_autograd_cache=True), _cpu_kernels({}) as kernels:
        return Built(_get("compile_fx")(graph, fakes, config_patches=dict(settings)), kernels)


@contextlib.contextmanager
def without_replacements(is_pinned: Callable[[Any], bool]) -> Iterator[None]:
    """For this thread, undo the user's replacements of torch's C functions and tensor methods.

    The graph already holds their effect. Inductor's decompositions would call them where eager does not.
    """
    thread = threading.get_ident()

    def by_thread(stock: Any, replacement: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: (stock if threading.get_ident() == thread else replacement)(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for owner, in_c in ((torch.Tensor, torch._C.TensorBase), (torch, torch._C._VariableFunctions)):
            for name, found in list(vars(owner).items()):
                if inspect.isfunction(found) and hasattr(in_c, name) and not is_pinned(found):
                    stack.enter_context(mock.patch.object(owner, name, by_thread(getattr(in_c, name), found)))
        yield


def serialize(built: Built) -> bytes | None:
    """None where Inductor keeps nothing to store, as when its caches are switched off.

    Inductor's bundle holds GPU kernels as binaries, but CPU kernels only as source. To find their binaries again it
    would first try the compiler in several subprocesses, for seconds. So they are stored beside the bundle.
    """
    if not hasattr(built.function, "serialize") or built.function.serialize() is None:
        return None
    bundle = _get("Bundle").serialize_compile_artifacts(_get("Bundle")(built.function))
    binaries = {key: Path(kernel().__self__.__file__).read_bytes() for key, kernel in built.kernels.items()}
    return pickle.dumps((bundle, binaries))


def deserialize(artifact: bytes) -> Callable[..., Any]:
    bundle, binaries = pickle.loads(artifact)
    with _cpu_kernels(binaries):
        return _get("Bundle").deserialize_compile_artifacts(bundle).compiled_fn


@contextlib.contextmanager
def _cpu_kernels(binaries: Mapping[str, bytes]) -> Iterator[dict[str, _Kernel]]:
    """Within this, a kernel that is among `binaries` is loaded from there. Yields the others that are asked for."""
    loader, thread = _get("CpuKernels"), threading.get_ident()
    others: dict[str, _Kernel] = {}

    def load(cls: Any, argtypes: Sequence[str], source: str, *args: Any, **kwargs: Any) -> _Kernel:
        if cls is not loader or threading.get_ident() != thread:
            return stock(cls, argtypes, source, *args, **kwargs)
        key = hashlib.sha256(f"{argtypes}{source}".encode()).hexdigest()
        if key not in binaries:
            return others.setdefault(key, stock(cls, argtypes, source, *args, **kwargs))
        with tempfile.TemporaryDirectory(prefix="accelshim-", ignore_cleanup_errors=True) as folder:
            (file := Path(folder, key + importlib.machinery.EXTENSION_SUFFIXES[-1])).write_bytes(binaries[key])
            module = cls._load_library_inner(str(file), key)
        return lambda: getattr(module, cls.entry_function)

    with _lock:
        stock = loader.load_pybinding_async.__func__
        with mock.patch.object(loader, "load_pybinding_async", classmethod(load)):
            yield others
