"""A patch whose target somebody replaces, or bypasses, after it was applied is a conflict by the first step."""

import functools
import logging.handlers

import pytest
import torch
from support import require, state_of
from toy_framework import STEP, patch, registry_of, states

import ds_gradfix
from ds_gradfix import State
from ds_gradfix.errors import PatchError
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.registry import Handler
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import Net, start_engine
from ds_gradfix.verify.trial import on_ranks

REPLACING = {
    "on the class": "toy.Engine.step = lambda self: 'own'",
    "under the old name": "toy.Engine.step = lambda self: 'own'\ntoy.Engine.step.__name__ = 'step'",
    "on the object": "engine.step = lambda: 'own'",
    "in a subclass": "class Own(toy.Engine):\n def step(self): return 'own'\nengine = Own()",
    "in the class's table": "toy.Engine.TABLE['step'] = lambda self: 'own'",
}
WRAPPING = {
    "in a global": "kept = toy.Engine.step\ntoy.Engine.step = lambda self: kept(self)",
    "in a closure": "toy.Engine.step = (lambda kept: lambda self: kept(self))(toy.Engine.step)",
    "in an attribute": "toy.Engine.kept = toy.Engine.step\ntoy.Engine.step = lambda self: self.kept()",
    "in a partial": "import functools\nengine.step = functools.partial(toy.Engine.step, engine)",
    "through super": "class Own(toy.Engine):\n def step(self): return super().step()\nengine = Own()",
}


def after(module, source, **selection):
    registry = registry_of(patch(handlers=(Handler(STEP, lambda original, self: "patched"),)), **selection)
    trainer = module("trainer", f"import toy\nengine = toy.Engine()\n{source}")
    registry.look_for_bypasses(trainer.engine)
    return registry, trainer.engine


@pytest.mark.parametrize("way", REPLACING)
def test_a_replacement_is_a_conflict_that_names_its_module(toy, module, way):
    registry, _ = after(module, REPLACING[way], strict=True)
    (row,) = registry.status()
    assert (row.state, row.reason) == (State.CONFLICT, "trainer has replaced Engine.step")
    with pytest.raises(PatchError, match="plus-one is conflict"):
        registry.enforce_strictness()


@pytest.mark.parametrize("way", WRAPPING)
def test_a_wrapper_that_leads_on_to_the_patch_is_none(toy, module, way):
    registry, engine = after(module, WRAPPING[way])
    assert (engine.step(), states(registry)) == ("patched", [State.APPLIED])


def own_clipping():
    """As in diffusion-pipe, it calls much of DeepSpeed and torch, but not their clipping."""
    from deepspeed import comm, get_accelerator
    from deepspeed.utils import groups

    def clip(engine):
        gradients = [parameter.grad for parameter in engine.parameters() if parameter.grad is not None]
        norm = torch.stack([gradient.norm() for gradient in gradients]).norm().to(get_accelerator().device_name())
        comm.all_reduce(norm, group=groups._get_data_parallel_group())
        for gradient in gradients:
            gradient.mul_((engine.gradient_clipping() * comm.get_world_size() / norm).clamp(max=1))

    return clip


def first_step_with_own_clipping(strict, device):
    import deepspeed

    ds_gradfix.apply(strict=strict)
    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("ds_gradfix").addHandler(log)
    engine = start_engine(Net(), {"gradient_clipping": 1.0})
    deepspeed.DeepSpeedEngine.clip_fp32_gradients = own_clipping()
    engine.backward(engine(torch.ones(3, 4), torch.ones(3, 4), "ab"))
    try:
        engine.step()
    except PatchError as error:
        return str(error), engine.global_steps
    return "\n".join(record.getMessage() for record in log.buffer), engine.global_steps


@pytest.mark.parametrize("strict", [False, True])
def test_a_trainer_that_replaces_the_caller_of_a_patched_function(strict):
    require(DEEPSPEED)
    if state_of("pipeline-clip-norm").state is not State.APPLIED:
        pytest.skip("this release needs no patch there")
    ((said, steps),) = on_ranks(DEEPSPEED, functools.partial(first_step_with_own_clipping, strict), 1)
    assert "pipeline-clip-norm" in said and "has replaced DeepSpeedEngine.clip_fp32_gradients" in said
    assert steps == (0 if strict else 1)
