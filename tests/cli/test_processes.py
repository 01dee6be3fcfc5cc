import dataclasses
import functools
import json

import pytest
import torch

from accelshim.cli import processes
from accelshim.devices import get_device
from accelshim.store.cache import Cache
from tests.cli.support import free_port, levels_apart, python, stock


def test_two_processes_on_one_cache_give_one_process_s_pictures(accelshim, tmp_path, request):
    prompts = ["a lighthouse", "雨の夜", "a/b"]
    (tmp_path / "prompts.txt").write_bytes("\r\n\r\n".join(prompts).encode("utf-8-sig"))
    run = ["run", "tiny:pixart-sigma", "--prompts", "prompts.txt", "--seed", 3, "--strict", "--quiet", "--out"]
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2]
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    saved = python(*launch, *address, "-m", "accelshim", *run, "two", cwd=tmp_path)
    assert sorted(saved.split()) == ["two/0001.png", "two/0002.png", "two/0003.png"]
    assert not Cache().damaged()

    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # as each of the two had; another count may round differently
    assert accelshim(*run, "one").status == 0
    index = json.loads((tmp_path / "two/prompts.json").read_bytes())
    assert list(index.values()) == prompts
    for name, prompt in index.items():
        assert (tmp_path / "two" / name).read_bytes() == (tmp_path / "one" / name).read_bytes()
        assert levels_apart(tmp_path / "two" / name, stock("pixart-sigma", 3, prompt=prompt)) <= 1


def test_the_backend_comes_from_the_device_record(monkeypatch):
    def init_process_group(backend, **_):
        raise LookupError(backend)

    record = dataclasses.replace(get_device("cpu"), process_group="hccl")
    monkeypatch.setattr(processes, "get_device", lambda place: record)
    monkeypatch.setattr(torch.distributed, "init_process_group", init_process_group)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(LookupError, match="hccl"), processes.joined("cpu"):
        pass


def test_half_a_launcher_s_environment_is_explained(accelshim, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    assert "cannot join" in accelshim("run", "tiny:flux").err
