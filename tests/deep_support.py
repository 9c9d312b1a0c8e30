"""Train a small model under the deep check."""

import hashlib
import random

import numpy as np
import torch
import torch.distributed as dist
from checked_engines import engine_for
from deep_cases import LENGTH, ROWS, WORDS, Host

import ds_gradfix
from ds_gradfix.verify.fixtures.deepspeed.data_parallel import weights_of


def batch_for(engine, replica=None):
    seed = 100 * (dist.get_rank() if replica is None else replica) + engine.micro_steps
    return torch.randint(WORDS, (ROWS, LENGTH), generator=torch.Generator().manual_seed(seed)).to(engine.device)


def train(engine, steps=1, loss=lambda engine: engine(batch_for(engine))):
    for _ in range(steps * engine.gradient_accumulation_steps()):
        engine.backward(loss(engine))
        engine.step()


def digest_of(engine):
    """Of the weights, the buffers, and what each generator would give next."""
    draws = [random.random(), np.random.rand(), torch.rand(2).tolist(), torch.rand(2, device=engine.device).tolist()]
    values = [each.tolist() for each in (*weights_of(engine), *engine.module.buffers())]
    return hashlib.sha256(repr((values, draws)).encode()).hexdigest()


def checked(change, config=None, deep=True, **options):
    """The report on one step of a `Host`, its text, and the digest of this rank's state afterwards."""
    random.seed(0), np.random.seed(0)
    engine = engine_for(config, lambda: Host(change))
    check = ds_gradfix.check(engine, steps=1, deep=deep, **options)
    train(engine)
    return check.report, str(check), digest_of(engine)
