"""What the tests of the check share."""

import gc
import importlib
import logging
import weakref
from logging.handlers import BufferingHandler

import torch
from support import require
from torch.utils._pytree import tree_flatten

from ds_gradfix import activation
from ds_gradfix.checking import session
from ds_gradfix.fixes import DEEPSPEED, MEGATRON
from ds_gradfix.verify.trial import on_ranks

_MODULES = {
    DEEPSPEED.name: ("ds_gradfix.checking.deepspeed",),
    MEGATRON.name: ("ds_gradfix.checking.megatron", "megatron.core.optimizer"),
}


def require_check(framework):
    """Also loads what each forked rank would otherwise import for itself."""
    require(framework)
    for module in ("ds_gradfix.checking.start", *_MODULES.get(framework.name, ())):
        importlib.import_module(module)
    gc.freeze()


def check_log():
    """Call the result for the messages that the check has logged since."""
    handler = BufferingHandler(1000)
    logging.getLogger("ds_gradfix").addHandler(handler)
    return lambda: [text for record in handler.buffer if "check: " in (text := record.getMessage())]


class _Tag:
    pass


def live_graph_nodes():
    """Call the result for the number of module outputs, made since, whose autograd nodes are still in memory."""
    tags = weakref.WeakSet()

    def tag(module, inputs, outputs):
        for output in tree_flatten(outputs)[0]:
            if getattr(output, "grad_fn", None) is not None:
                tags.add(output.grad_fn.metadata.setdefault(_Tag, _Tag()))

    def count():
        gc.collect()
        return len(tags)

    torch.nn.modules.module.register_module_forward_hook(tag)
    return count


def verdicts_on(framework, fixture, plugin):
    """What the default check logs in a fixture's run, on any rank. A run that ends in an error has its say first."""

    def work(device):
        log = check_log()
        if framework is MEGATRON:
            with_an_optimizer()
        try:
            list(fixture.run(device))
        except Exception:
            if not any("MISMATCH" in line for line in log()):
                raise
        session.tell_of_short_jobs()  # as the interpreter's exit would, which a forked rank skips
        return log()

    require_check(framework)
    return [line for lines in on_ranks(framework, work, fixture.ranks, plugin._replace(checks=True)) for line in lines]


def with_an_optimizer():
    """Most of Megatron's fixtures compare gradients and take no step. This gives them steps that move no weight."""
    from ds_gradfix.verify.fixtures.megatron import jobs
    from ds_gradfix.verify.fixtures.megatron.stand_ins import stand_in_for_cuda_types

    def run_schedule(chunks, *args, original=jobs.run_schedule, **kwargs):
        from megatron.core import optimizer

        if hasattr(chunks[0], "zero_grad_buffer") and not activation.CHECKS._members:
            stand_in_for_cuda_types()
            settings = optimizer.OptimizerConfig(lr=0.0, clip_grad=0.0, bf16=chunks[0].config.bf16)
            stepper = optimizer.get_megatron_optimizer(settings, list(chunks))
            for _ in range(3):
                original(chunks, *args, **kwargs)
                stepper.step()
                stepper.zero_grad()
                for chunk in chunks:
                    chunk.zero_grad_buffer()
        original(chunks, *args, **kwargs)

    jobs.run_schedule = run_schedule
