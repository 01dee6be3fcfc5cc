"""The ways of running a workload. Each takes a case and a cache folder, and gives a function for one step."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import importlib.metadata
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch._inductor.config
import torch.utils._pytree as pytree

from accelshim import enable_accel
from accelshim.cli.contest import compile_with_inductor, own_recompile_limit, twin
from benchmarks import workloads
from benchmarks.workloads import Case

Step = Callable[[], torch.Tensor]


def copied(case: Case) -> Case:
    return dataclasses.replace(case, model=twin(case.model))


def in_fp32(case: Case) -> Case:
    """The baseline of a row: the case itself, or its half-precision weights and inputs widened."""
    if case.model.dtype is torch.float32:
        return case
    model = twin(case.model)
    model.load_state_dict({name: value.float() for name, value in model.state_dict().items()}, assign=True)
    return Case(model, dict(case.inputs), case.method).to(torch.float32)


def eager(case: Case, row: str, cache: Path) -> Step:
    return case.step


def accelshim(case: Case, row: str, cache: Path) -> Step:
    case = copied(case)
    enable_accel(case.model, strict=True, cache_dir=cache / "accelshim")
    return case.step


def accelshim_on_inductor(case: Case, row: str, cache: Path) -> Step:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "our-inductor")
    case = copied(case)
    enable_accel(case.model, target="inductor", strict=True, cache_dir=cache / "accelshim")
    return case.step


def inductor(case: Case, row: str, cache: Path) -> Step:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "inductor")
    case = copied(case)
    compile_with_inductor(case.model)
    return case.step


def inductor_frozen(case: Case, row: str, cache: Path) -> Step:
    """The whole model, with its weights made constants and packed. A later change to a weight is ignored."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "inductor")
    case = copied(case)
    getattr(case.model, "decoder", case.model).compile(dynamic=False, **own_recompile_limit())
    # Dynamo reads this setting too, so passing it in `options` would not be enough.
    return torch._inductor.config.patch(freezing=True)(case.step)


class _Positional(torch.nn.Module):
    """OpenVINO's converter wants a module of tensors alone."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.model, self.method = case.model, case.method
        self.tensors, self.structure = pytree.tree_flatten(case.inputs)

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return Case(self.model, pytree.tree_unflatten(tensors, self.structure), self.method).step()


def openvino(case: Case, row: str, cache: Path, int8: bool = False) -> Step:
    """Fixed shapes, and fp32 arithmetic unless the weights are bf16 and the CPU has instructions for that.

    With `int8`, NNCF quantizes weights and activations, calibrated on the very input that is then timed.
    """
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # importing it would otherwise report to its makers
    import openvino as ov

    module = _Positional(in_fp32(case)).eval()
    versions = [importlib.metadata.version(name) for name in ("openvino", "torch", "diffusers")]
    key = hashlib.sha256(f"{versions}{Path(workloads.__file__).read_text()}".encode()).hexdigest()[:12]
    folder = cache / "openvino" / f"{row}{'-int8' * int8}-{key}"
    if not folder.exists():
        shapes = [ov.PartialShape(tensor.shape) for tensor in module.tensors]
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):  # the shapes are fixed anyway
            converted = ov.convert_model(module, example_input=tuple(module.tensors), input=shapes)
        if int8:
            os.environ["NNCF_CI"] = "1"  # which turns its reporting off
            import nncf

            sample = nncf.Dataset([[tensor.numpy() for tensor in module.tensors]])
            converted = nncf.quantize(converted, sample, subset_size=1, model_type=nncf.ModelType.TRANSFORMER)
        ov.save_model(converted, folder.with_suffix(".partial") / "model.xml", compress_to_fp16=False)
        folder.with_suffix(".partial").rename(folder)
        del converted
    core = ov.Core()
    in_bf16 = case.model.dtype is torch.bfloat16 and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if in_bf16 else "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = core.compile_model(folder / "model.xml", "CPU", settings).create_infer_request()
    infer = functools.partial(request.infer, [tensor.numpy() for tensor in module.tensors], share_inputs=True)
    return lambda: torch.from_numpy(infer()[0])


CONTENDERS: dict[str, Callable[[Case, str, Path], Step]] = {
    "eager": eager,
    "accelshim": accelshim,
    "inductor": inductor,
    "inductor-frozen": inductor_frozen,
    "openvino": openvino,
}
ON_OTHER_TARGETS = {"accelshim on inductor": accelshim_on_inductor}
