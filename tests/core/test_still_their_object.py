import copy
import gc
import inspect
import io
import pickle
import weakref

import diffusers
import numpy as np
import pytest
import torch

from accelshim import enable_accel
from accelshim.testing.pipelines import tiny_pipeline
from tests.core.twins import Twins, error, finish, picture, pixart, pixart_inputs, report, start, step


def saved_by_torch(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_by_torch])
def test_a_copy_is_an_independent_stock_module(duplicate):
    twins = Twins.of_model()
    other, stock = duplicate(twins.ours), twins.last
    twins.after(lambda model: model.proj_out.weight.mul_(2))
    assert torch.equal(step(other), stock)
    assert b"accelshim" not in pickle.dumps(twins.ours)


def test_a_shallow_copy_works_after_its_original_is_gone():
    twins = Twins.of_model()
    other, expected = copy.copy(twins.ours), twins.last
    del twins
    gc.collect()
    assert error(step(other), expected) < 1e-4


def test_a_pipeline_looks_and_saves_as_stock(tmp_path):
    signature = inspect.signature(diffusers.DDPMPipeline.__call__)
    twins = Twins.of_pipeline("ddpm", target="torch")
    ours, twin = twins.ours, twins.twin
    assert inspect.signature(type(ours).__call__) == signature and type(ours) is type(twin)
    assert list(ours.unet.state_dict()) == list(twin.unet.state_dict())
    assert (repr(ours), repr(ours.unet)) == (repr(twin), repr(twin.unet))
    for pipe, folder in ((ours, "ours"), (twin, "twin")):
        pipe.save_pretrained(tmp_path / folder)
    for file in (tmp_path / "twin").rglob("*.*"):
        assert file.read_bytes() == (tmp_path / "ours" / file.relative_to(tmp_path / "twin")).read_bytes()
    assert np.array_equal(picture(copy.deepcopy(ours), "ddpm"), twins.last)
    derived = [diffusers.DDIMPipeline.from_pipe(pipe) for pipe in (ours, twin)]
    assert error(*(picture(pipe, "ddpm") for pipe in derived)) < 1e-4


def test_deleting_it_frees_it(tmp_path):
    call = vars(diffusers.PixArtSigmaPipeline)["__call__"]
    pipe = enable_accel(tiny_pipeline("pixart-sigma"), strict=True, cache_dir=tmp_path, target="torch")
    picture(pipe, "pixart-sigma")
    assert report(pipe)["traces"] > 0
    alive = [weakref.ref(part) for part in (pipe, *pipe.transformer.modules(), *pipe.transformer.parameters())]
    del pipe
    gc.collect()
    assert [type(ref()) for ref in alive if ref() is not None] == []
    assert vars(diffusers.PixArtSigmaPipeline)["__call__"] is call


def test_a_replaced_weight_is_freed():
    twins = Twins.of_model()
    old = weakref.ref(twins.ours.transformer_blocks[0].attn1.to_q.weight)
    twins.both(lambda model: model.load_state_dict(pixart(1).state_dict(), assign=True))
    gc.collect()
    assert old() is None


def test_twelve_widths_and_twelve_shapes_leave_torch_as_found():
    settings = lambda: (torch._dynamo.config.get_config_copy(), torch.compiler.config.get_config_copy())  # noqa: E731
    before, state = settings(), torch.get_rng_state()
    for width in range(1, 13):
        make = lambda w=width: pixart(num_layers=1, attention_head_dim=2 * w, cross_attention_dim=4 * w)  # noqa: E731
        twins = Twins(make, lambda model, w=width: step(model, **pixart_inputs(features=4 * w)), target="torch")
    for size in range(2, 14):
        twins.run = lambda model, size=size: step(model, **pixart_inputs(2, 2 * size, 8, size, 48))
        twins.check()
    assert settings() == before and torch.equal(torch.get_rng_state(), state)


def test_importing_changes_no_setting():
    code = """
        import json, os, torch, torch._dynamo, torch._inductor.config

        def state():
            configs = [part.config.get_config_copy() for part in (torch._dynamo, torch._inductor)]
            return repr((configs, os.environ, torch.get_num_threads(), torch.initial_seed(), vars(torch.nn.Module)))

        before = state()
        from accelshim import *
        print(json.dumps(state() == before))
    """
    assert finish(start(code, prelude="")) is True
