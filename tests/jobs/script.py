"""Act out a job's script on one rank, on an engine and on the reference at once."""

import contextlib
import hashlib
import math
import os
import time

import torch
import torch.distributed as dist
from torch import nn

from . import engines
from .job import BEFORE_A_MICRO_BATCH, WITHIN_A_STEP
from .models import Branches, InjectedFailure, Network, loss_in
from .reference import RATE, Reference

CLIP_BY_HAND = 0.2
_WITHOUT_STATES = {"load_optimizer_states": False}
LOADS = {
    "all": {},
    "module only": {"load_module_only": True, **_WITHOUT_STATES},
    "no states": _WITHOUT_STATES,
    "older tag": _WITHOUT_STATES,
}


class NothingToTrain(Exception):
    pass


def _call(function, *args, **kwargs):
    return function(*args, **kwargs)


class Script:
    """`observe` is called with each engine that trains the job's model. `meter` is told of each step and pass."""

    def __init__(self, job, folder, observe=lambda engine: None, device="cpu", meter=None):
        self.job, self.folder, self.observe, self.device, self.meter = job, folder, observe, device, meter
        self.digest = hashlib.sha256()
        self.run_engine = torch.compile(_call, backend="eager") if job.compiled else _call
        self.dtype = engines.DTYPES[job.config.precision]
        self.model, self.replicas = job.model, range(job.config.ranks)
        if job.config.tensor_parallel:
            self.model, self.replicas = job.model._replace(width=job.model.width + dist.get_rank()), [dist.get_rank()]
        if job.model.spread == "autotp":
            self.replicas = [0]
        self.reference = Reference(self.model, self.dtype, device, engines.DTYPES.get(job.config.autocast))
        self.step_number, self.generation, self.rival_engine, self.critics = 0, 0, None, {}
        self.start_engine()

    def run(self):
        """Stops at the first wrong step. Returns what was wrong, if anything, and a digest of every weight."""
        for number, actions in enumerate(self.job.steps):
            self.step_number = number
            if self.meter:
                self.meter.next_step()
            self.reference.start_from(engines.weights_of(self.engine))
            for action in actions:
                if action.kind not in WITHIN_A_STEP:
                    getattr(self, action.kind)(action)
            self.train([action for action in actions if action.kind in WITHIN_A_STEP])
            weights = engines.weights_of(self.engine)
            miss, name = self.worst_miss(weights)
            # The reference does not follow the rival, whose gradient some releases divide by this engine's steps.
            has_rival = self.rival_engine and self.engine.gradient_accumulation_steps() == 1
            rivals = engines.weights_of(self.rival_engine) if has_rival else []
            self.digest.update(repr([weight.tolist() for weight in weights + rivals]).encode())
            anywhere = torch.tensor(miss, device=self.device)
            dist.all_reduce(anywhere, dist.ReduceOp.MAX)
            if anywhere > 1:
                return f"step {self.step_number}: {name} is off by {miss:.3g} times what rounding explains", ""
        return "", self.digest.hexdigest()

    def worst_miss(self, weights):
        config = self.job.config
        if config.muon:
            self.reference.take_muon_step()
            return self.reference.worst_miss(weights)
        self.reference.scale(config.loss_factor)
        if config.clipping:
            self.reference.clip(config.clipping * config.loss_factor)
        self.reference.decay(config.decay)
        return self.reference.worst_miss(weights, RATE / 2 if config.edits_gradients else RATE)

    def start_engine(self, weights=()):
        from deepspeed.utils import set_z3_leaf_modules

        os.environ.pop("DS_GRADFIX_TIMEOUT", None)  # a start-up may have one
        network = Network(self.model).to(self.dtype)
        for parameter, weight in zip(network.parameters(), weights):
            parameter.data.copy_(weight)
        if self.job.model.leaf:
            set_z3_leaf_modules(network, [Branches])
        accumulation = 1 if self.job.accumulates_by_hand else self.job.config.micro_batches
        self.engine, self.inner_optimizer = engines.build_engine(network, self.job.config, accumulation)
        self.trainable = [parameter.requires_grad for parameter in network.parameters()]
        for parameter, trainable in zip(self.reference.network.parameters(), self.trainable):
            parameter.requires_grad_(trainable)
        self.has_taken_a_plain_step = False
        self.observe(self.engine)

    def batch(self, number, rank=None, fails_after=""):
        if rank is None:
            rank = dist.get_rank() if dist.get_rank() in self.replicas else self.replicas[0]
        seed = torch.Generator().manual_seed(hash((self.job.seed, rank, self.step_number, number)) % 2**31)
        x, target = torch.randn(2, engines.ROWS, self.model.width, generator=seed).to(
            self.device, self.dtype, non_blocking=True
        )
        # Every rank must fail, and at the same point, or no framework could go on.
        return x, target, "ab" if fails_after else self.job.route(rank, self.step_number, number), fails_after

    def add_to_reference(self, number, fails_after="", share=1.0):
        share /= 1 if self.job.config.sequence_parallel else len(self.replicas)
        for rank in self.replicas:
            self.reference.add(self.batch(number, rank, fails_after), share, self.job.config.micro_batches)

    def loss(self, number, fails_after=""):
        model = self.engine.module if self.job.loop == "bare" else self.engine
        return loss_in(model(*self.batch(number, fails_after=fails_after)))

    def backward(self, loss, is_last=True):
        if not loss.requires_grad:
            raise NothingToTrain("PyTorch raises here too")
        with self.meter.backward_pass() if self.meter else contextlib.nullcontext():
            self.run_engine(self.run_backward, loss * self.job.config.loss_factor, is_last)

    def run_backward(self, loss, is_last):
        engine, count = self.engine, self.job.config.micro_batches
        if self.job.loop == "trainer":
            engine.set_gradient_accumulation_boundary(is_last)
            engine.backward(loss / count, scale_wrt_gas=False)
        elif self.job.loop in ("direct", "bare"):
            is_scaled = self.dtype is torch.float16 or self.job.config.autocast == "fp16"
            (engine.scale(loss) if is_scaled else loss).backward()
        elif self.job.loop == "twice":
            engine.backward(loss / (2 * count), retain_graph=True)
            engine.backward(loss / (2 * count))
        else:
            engine.backward(loss / count if self.job.accumulates_by_hand else loss)

    def train(self, actions=(), factor=1.0):
        count = self.job.config.micro_batches
        early = [self.loss(number) for number in range(count)] if self.job.loop == "forwards first" else None
        spoils = any(action.kind == "spoil" for action in actions)
        # Until the engine has seen the script go without, it takes such a clear for a habit.
        late = [action for action in actions if self.has_taken_a_plain_step or action.kind == "clip"]
        for number in range(count):
            for action in late if 0 < number == count - 1 else ():
                if action.kind == "forget":
                    self.clear(action)
            now = [action for action in actions if action.before == number]
            for action in now:
                if action.kind in BEFORE_A_MICRO_BATCH:
                    getattr(self, action.kind)(action)
            if self.job.idle_clear:
                engines.clear(self.job.idle_clear, self.engine, self.inner_optimizer)
            loss = (early[number] if early else self.loss(number)) * factor
            for action in now if loss.requires_grad else ():
                loss = self.critic(action)(loss[None])[0] if action.kind == "critic" else loss
            with self.spoiling() if spoils else contextlib.nullcontext():
                self.backward(loss, is_last=number == count - 1)
            self.add_to_reference(number)
            for critic in self.critics.values():
                critic.zero_grad()
            if any(action.kind == "read" for action in now):
                self.norms = [each.grad.norm() for each in self.engine.module.parameters() if each.grad is not None]
            if number == count - 1 and any(action.kind == "halve" for action in actions):
                engines.halve_gradients(self.engine)
                self.reference.scale(0.5)
            for action in late if number == count - 1 else ():
                if action.kind in ("clip", "regret"):
                    getattr(self, action.kind)(action)
            if self.job.loop in ("engine", "direct", "bare") or number == count - 1:
                self.run_engine(self.engine.step)
        self.has_taken_a_plain_step |= not actions
        if spoils:
            self.reference.sums[1].zero_()  # the stem's bias

    # The actions.

    def clip(self, action):
        nn.utils.clip_grad_norm_(self.engine.module.parameters(), CLIP_BY_HAND * self.job.config.loss_factor)
        self.reference.clip(CLIP_BY_HAND)

    def regret(self, action):
        self.clear(action)

    def spoiling(self):
        bias = self.engine.module.stem.bias
        return (
            bias.register_hook(lambda gradient: gradient * math.nan) if bias.requires_grad else contextlib.nullcontext()
        )

    def critic(self, action):
        key = action.accumulation, action.is_frozen
        if key not in self.critics:
            os.environ.pop("DS_GRADFIX_TIMEOUT", None)
            self.critics[key] = engines.build_critic(*key, self.device)
        return self.critics[key]

    def swap(self, action):
        """As for averaged weights."""
        module, swaps = self.engine.module, dist.get_rank() == 0 or not action.alone
        kept = engines.put_weights(module, action.swap, lambda name, values: 1 - values) if swaps else None
        if action.saves:
            self.engine.save_checkpoint(self.folder, f"swapped {self.step_number}")
        else:
            self.evaluate(action)
        if swaps:
            engines.put_weights(module, action.swap, lambda name, values: kept[name])

    def noise(self, action):
        for sign in (1, -1):
            engines.put_weights(self.engine.module, action.swap, lambda name, values, sign=sign: values + sign * 0.01)
        self.reference.start_from(engines.weights_of(self.engine))

    def saliency(self, action):
        if dist.get_rank() == 0:
            self.probe(action)

    def embed(self, action):
        if dist.get_rank() == 0:
            with torch.no_grad():
                self.engine.module.stem(self.batch(-7)[0])

    def clear(self, action):
        engines.clear(action.clear, self.engine, self.inner_optimizer)
        self.reference.clear()

    def freeze(self, action, wanted=False):
        """A weight that the optimizer was never given stays frozen."""
        for network in (self.engine.module, self.reference.network):
            chosen = set(network.layer(action.layer).parameters())
            for parameter, trainable in zip(network.parameters(), self.trainable):
                if parameter in chosen:
                    parameter.requires_grad_(wanted and (trainable or self.job.config.optimizes_frozen))

    def thaw(self, action):
        self.freeze(action, wanted=True)

    def evaluate(self, action):
        self.engine.eval()
        with torch.no_grad():
            self.loss(-1)
        self.engine.train()

    def stall(self, action):
        """Longer than any time limit that the plugin may have."""
        os.environ["DS_GRADFIX_TIMEOUT"] = "0.05"
        time.sleep(0.3 * (dist.get_rank() == 0))

    def resume(self, action):
        self.generation += 1
        self.thaw_everything()
        self.engine.save_checkpoint(self.folder, str(self.generation))
        if action.load == "older tag":
            self.train()
            self.reference.clear()
            self.engine.save_checkpoint(self.folder, f"after {self.generation}")
        dist.barrier()
        self.start_engine()
        self.engine.load_checkpoint(self.folder, str(self.generation), **LOADS[action.load])

    def overwrite(self, action):
        for network in (self.engine.module, self.reference.network):
            engines.overwrite(list(network.layer(action.layer).parameters()))

    def thaw_everything(self):
        """DeepSpeed cannot load a checkpoint into an engine that has other parameters frozen."""
        for parameter, trainable in zip(self.engine.module.parameters(), self.trainable):
            parameter.requires_grad_(trainable)

    def restart(self, action):
        self.generation += 1
        weights, self.rival_engine, self.critics = engines.weights_of(self.engine), None, {}
        engines.join_a_new_process_group(f"{self.folder}/store {self.generation}")
        self.start_engine(weights)

    def overflow(self, action):
        self.train(factor=math.inf)
        self.reference.clear()

    def drop(self, action, factor=1.0):
        self.backward(self.loss(-6) * factor)
        self.clear(action)

    def poison(self, action):
        self.drop(action, math.nan)

    def fail(self, action):
        has_failed = True
        with contextlib.suppress(InjectedFailure):
            self.backward(self.loss(-3, action.layer))
            has_failed = False  # nothing before that layer needs a gradient
        if action.clear or self.job.idle_clear:
            self.clear(action._replace(clear=action.clear or self.job.idle_clear))
        else:
            # Of two passes on one graph, the first fails.
            self.add_to_reference(-3, action.layer, share=0.5 if has_failed and self.job.loop == "twice" else 1.0)

    def probe(self, action):
        x, *rest = self.batch(-4)
        loss_in(self.engine.module(x.requires_grad_(), *rest)).backward()
        self.digest.update(repr(x.grad.tolist()).encode())
        self.clear(action)

    def rival(self, action):
        """As a GAN's generator trains through its discriminator."""
        if self.rival_engine is None:
            os.environ.pop("DS_GRADFIX_TIMEOUT", None)
            torch.manual_seed(1)
            width = self.model.width
            self.rival_engine, _ = engines.build_engine(nn.Linear(width, width).to(self.dtype), self.job.config, 1)
        x, *rest = self.batch(-5)
        self.rival_engine.backward(loss_in(self.engine(self.rival_engine(x), *rest)) * self.job.config.loss_factor)
        self.rival_engine.step()
        self.clear(action)
