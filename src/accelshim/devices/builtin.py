"""The devices that accelshim knows without being told."""

from __future__ import annotations

import dataclasses

from accelshim.devices.record import Device

CPU = Device(
    "cpu",
    float64=True,
    complex=True,
    int64=True,
    rng=True,
    host_timesteps=False,
    static_shapes=False,
    chunk_as_slices=False,
    training=True,
    default_target="native",
    priority=0,
    grouped_attention=True,
)
_GPU = dataclasses.replace(CPU, default_target="inductor", grouped_attention=False)

BUILT_IN = (
    CPU,
    dataclasses.replace(_GPU, name="cuda", process_group="nccl", priority=50),
    # Intel's consumer GPUs have no float64, and a record cannot tell them from the data-centre ones.
    dataclasses.replace(_GPU, name="xpu", float64=False, process_group="xccl", priority=40),
    Device(
        "neuron",
        flash_attention_multiple=2048,
        process_group="neuron",
        default_target="neuron",
        priority=35,
        package="torch_neuronx",
        probe_with_op=False,  # the process group must come first, and a started runtime raises in a forked child
        cache_variable="TORCH_NEURONX_NEFF_CACHE_DIR",
    ),
    Device(
        "npu",
        chunk_as_slices=False,
        training=True,
        process_group="hccl",
        default_target="mindie",
        priority=30,
        package="torch_npu",
    ),
    Device(
        "mps",
        complex=True,
        int64=True,
        host_timesteps=False,
        static_shapes=False,
        chunk_as_slices=False,
        priority=20,
        grouped_attention=True,
    ),
)
