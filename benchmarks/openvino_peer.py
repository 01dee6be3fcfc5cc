"""OpenVINO as a peer: a model converted once, and compiled for fixed shapes."""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.utils._pytree as pytree

from benchmarks.workloads import Case

NAME = "OpenVINO"
NO_REPORTING = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}  # or they would report to their makers


class _Positional(torch.nn.Module):
    """OpenVINO's converter wants a module of tensors alone."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.model, self.method = case.model, case.method
        self.tensors, self.structure = pytree.tree_flatten(case.inputs)

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return Case(self.model, pytree.tree_unflatten(tensors, self.structure), self.method).step()


def missing(int8: bool = False) -> str | None:
    absent = (name for name in ("openvino", "nncf")[: 1 + int8] if importlib.util.find_spec(name) is None)
    return next((f"run pip install {name}" for name in absent), None)


def _key(case: Case, int8: bool, any_size: bool) -> str:
    """Of the libraries, the model's configuration, and the ends of every weight and input."""
    packages = ("openvino", "torch", type(case.model).__module__.partition(".")[0], *["nncf"] * int8)
    config = case.model.config if isinstance(case.model.config, dict) else case.model.config.to_dict()
    public = sorted((name, repr(value)) for name, value in config.items() if not name.startswith("_"))
    tensors = [*case.model.state_dict().values(), *pytree.tree_leaves(case.inputs)]
    ends = [(tuple(each.shape), each.flatten()[:4].tolist(), each.flatten()[-4:].tolist()) for each in tensors]
    parts = [list(map(importlib.metadata.version, packages)), public, ends, list(case.inputs), case.method, any_size]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def converted(case: Case, name: str, cache: Path, int8: bool = False, any_size: bool = False) -> Path:
    """The file of an fp32 case, made once. It is for the case's shapes, unless `any_size`.

    With `int8`, NNCF quantizes weights and activations, calibrated on the very input that is then timed.
    """
    folder = cache / "openvino" / f"{name}-{_key(case, int8, any_size)}"
    if not folder.exists():
        os.environ.update(NO_REPORTING)
        import openvino

        module = _Positional(case).eval()
        shapes = [openvino.PartialShape([-1] * each.dim() if any_size else each.shape) for each in module.tensors]
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):  # errors are measured anyway
            model = openvino.convert_model(module, example_input=tuple(module.tensors), input=shapes)
        if int8:
            import nncf

            sample = nncf.Dataset([[tensor.numpy() for tensor in module.tensors]])
            model = nncf.quantize(model, sample, subset_size=1, model_type=nncf.ModelType.TRANSFORMER)
        shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
        openvino.save_model(model, partial / "model.xml", compress_to_fp16=False)
        partial.rename(folder)
    return folder / "model.xml"


def compiled(path: Path, case: Case, bf16: bool = False) -> Callable[..., torch.Tensor]:
    """A function of tensors shaped as the case's inputs. It computes in fp32, or in `bf16` if the CPU can."""
    os.environ.update(NO_REPORTING)
    import openvino

    core = openvino.Core()
    if (model := core.read_model(path)).is_dynamic():
        shapes = [openvino.PartialShape(tensor.shape) for tensor in pytree.tree_leaves(case.inputs)]
        model.reshape(dict(enumerate(shapes)))
    in_bf16 = bf16 and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    properties = {
        "INFERENCE_PRECISION_HINT": "bf16" if in_bf16 else "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = core.compile_model(model, "CPU", properties).create_infer_request()
    return lambda *tensors: torch.from_numpy(request.infer([each.numpy() for each in tensors], share_inputs=True)[0])
