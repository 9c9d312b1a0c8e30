"""Small imitations of what programs that exist only as source do to DeepSpeed, with the default check on.

Megatron-LM's and Megatron-DeepSpeed's own `megatron` packages are imitated in tests/fixes/megatron.
"""

import copy
import functools
import logging.handlers

import pytest
import torch
import torch.distributed as dist
from support import require
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.compare import compare
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import BF16, RATE, sgd, start_engine, weights_of
from ds_gradfix.verify.fixtures.deepspeed.stage3_modules import releasing
from ds_gradfix.verify.trial import Plugin, on_ranks

WIDTH, ACCUMULATION, STEPS = 4, 4, 3
PIPELINE = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": ACCUMULATION, "gradient_clipping": 0.0}


class Block(nn.Module):
    """Passes on the hidden states and what conditions them: a mask or a timestep's embedding."""

    def __init__(self, linear=None, is_last=False):
        super().__init__()
        self.linear, self.is_last = linear or nn.Linear(WIDTH, WIDTH), is_last

    def forward(self, inputs):
        hidden = self.linear(inputs[0]).tanh() * inputs[1]
        return hidden if self.is_last else (hidden, inputs[1])


def blocks():
    torch.manual_seed(0)
    return [Block(), Block(), Block(), Block(is_last=True)]


def beside_one_process(engine, layers, plain, condition, before_step=lambda: None):
    start, optimizer = copy.deepcopy(plain), sgd(plain.parameters())
    for _ in range(STEPS):
        x, y, extra = torch.randn(3, ACCUMULATION, 2, WIDTH)
        before_step()
        engine.train_batch(iter(zip(zip(x, condition(extra)), y)))
        optimizer.zero_grad()
        mse_loss(plain((x, condition(extra))), y).backward()
        optimizer.step()
    own = set(engine.module.parameters())
    trained = zip(start.named_parameters(), nn.Sequential(*layers).parameters(), plain.parameters())
    return [(name, first - got, first - wanted) for (name, first), got, wanted in trained if got in own]


def gpt_neox():
    """Its own topology and batch function, and a boolean mask that crosses the stages."""
    import deepspeed
    from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology

    layers, topology = blocks(), PipeModelDataParallelTopology(num_pp=2, num_mp=1, num_dp=1)
    engine = start_engine(deepspeed.PipelineModule(layers, topology=topology, loss_fn=mse_loss), PIPELINE)
    engine.set_has_attention_mask(True)
    engine.set_batch_fn(lambda batch: batch)
    return beside_one_process(engine, layers, nn.Sequential(*blocks()), lambda values: values > 0)


def megatron_deepspeed():
    """A layer that the first and the last stage share, and DeepSpeed's own checkpoints."""
    import deepspeed

    layers, plain = blocks(), nn.Sequential(*blocks())
    plain[2].linear, layers[2].linear = plain[0].linear, layers[0].linear
    weights = ["linear.weight", "linear.bias"]
    tied = deepspeed.pipe.TiedLayerSpec("tied", Block, layers[0].linear, tied_weight_attr=weights)
    specs = [tied, layers[1], tied, layers[3]]
    options = {"partition_method": "uniform", "activation_checkpoint_interval": 1}
    engine = start_engine(deepspeed.PipelineModule(specs, 2, loss_fn=mse_loss, **options), PIPELINE)
    return beside_one_process(engine, layers, plain, lambda values: values > 0)


def diffusion_pipe():
    """An optimizer that is attached after `initialize`, torch's checkpoints, and shapes that it resets in each step."""
    import deepspeed

    layers, recompute = blocks(), functools.partial(checkpoint, use_reentrant=False)
    options = {"activation_checkpoint_interval": 1, "activation_checkpoint_func": recompute}
    model = deepspeed.PipelineModule(layers, 2, loss_fn=mse_loss, checkpointable_layers=["Block"], **options)
    engine = deepspeed.initialize(model=model, config=PIPELINE)[0]
    engine._support_torch_style_backward = True
    engine._configure_optimizer(sgd, list(model.parameters()))
    return beside_one_process(engine, layers, nn.Sequential(*blocks()), torch.sigmoid, engine.reset_activation_shape)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1, bias=False)

    def forward_value(self, x):
        return self.head(self.body(x))


def deepspeed_chat():
    """Under ZeRO-3, a head on a body from `zero.Init`, trained through a method other than `forward`."""
    import deepspeed

    torch.manual_seed(0)
    plain = Critic().bfloat16().float()
    critic, optimizer = copy.deepcopy(plain), sgd(plain.parameters())
    start = [weight.detach().clone() for weight in plain.parameters()]
    deepspeed.zero.Init(critic.body.bfloat16(), dtype=torch.bfloat16)
    engine = start_engine(critic, {**releasing(), **BF16})
    for _ in range(STEPS):
        batches = torch.rand(dist.get_world_size(), 3, WIDTH).bfloat16()
        with torch.no_grad():
            engine.forward_value(batches[dist.get_rank()])
        engine.backward(engine.forward_value(batches[dist.get_rank()]).mean() / RATE)
        engine.step()
        optimizer.zero_grad()
        (plain.forward_value(batches.float()).mean() / RATE).backward()
        optimizer.step()
    trained = zip(start, weights_of(engine), plain.named_parameters())
    return [(name, first - got, first - wanted) for first, got, (name, wanted) in trained]


TOLERANCES = {gpt_neox: 1e-3, megatron_deepspeed: 1e-3, diffusion_pipe: 1e-3, deepspeed_chat: 2e-2}  # the last is bf16


@pytest.mark.parametrize("program", TOLERANCES)
def test_it_trains_as_one_process_does_and_the_check_says_so(program):
    def work(device):
        log = logging.handlers.BufferingHandler(100)
        logging.getLogger("ds_gradfix").addHandler(log)
        return compare(program()), "\n".join(record.getMessage() for record in log.buffer)

    require(DEEPSPEED)
    comparisons, logs = zip(*on_ranks(DEEPSPEED, work, 2, Plugin(checks=True)))
    assert max(comparisons).error < TOLERANCES[program]
    assert "check: match" in logs[0], logs[0]
