"""The network that a `Model` describes."""

import contextlib
import functools
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .spread_layers import SPREAD_LAYERS


class InjectedFailure(MemoryError):
    pass


def _fail(gradient):
    raise InjectedFailure


class GainedLinear(nn.Linear):
    """Autograd saves the gain itself, where it saves only a view of a linear layer's weight."""

    def __init__(self, width):
        super().__init__(width, width)
        self.gain = nn.Parameter(torch.rand(width) + 0.5, requires_grad=False)

    def forward(self, hidden):
        return super().forward(self.gain * hidden)


class Proxy(nn.Module):
    """Answers for the module that it wraps, as PEFT's wrappers do."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        return getattr(self._modules["inner"], name)

    def forward(self, hidden):
        return self.inner(hidden)


def _in_tiles(layer, hidden):
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledMLP

    return TiledMLP.apply(nn.Module.__call__, layer, hidden[None], len(hidden), list(layer.parameters()))[0]


class Branches(nn.ModuleDict):
    def __init__(self, model, is_reference):
        width, has_gain = model.width, model.oddity == "frozen gain"
        super().__init__({name: GainedLinear(width) if has_gain else nn.Linear(width, width) for name in "abc"})
        self.model, self.is_tiled = model, model.oddity == "tiles" and not is_reference

    def run(self, hidden, route, fails_after):
        for name in route:
            if name == fails_after and hidden.requires_grad:
                hidden.register_hook(_fail)
            is_tiled = (
                self.is_tiled and name == "a" and hidden.requires_grad
            )  # else it has no graph, in one process too
            layer = functools.partial(_in_tiles, self[name]) if is_tiled else self[name]
            if self.model.checkpoint:
                layer = functools.partial(checkpoint, layer, use_reentrant=self.model.checkpoint == "reentrant")
            hidden = hidden + layer(hidden).tanh()
        return hidden

    def forward(self, *args):
        return {"hidden": self.run(*args)} if self.model.leaf == "dict" else self.run(*args)


class Network(nn.Module):
    def __init__(self, model, is_reference=False):
        super().__init__()
        torch.manual_seed(0)
        self.model = model
        self.stem = nn.Linear(model.width, model.width)
        self.branches = Branches(model, is_reference)
        self.head = nn.Linear(model.width, model.width)
        if model.tied:
            self.head.weight = self.stem.weight
        if model.oddity == "proxy":
            self.head = Proxy(self.head)
        if model.oddity == "empty":
            self.nothing = nn.Linear(model.width, 0, bias=False)
        if model.oddity == "sparse":
            self.table = nn.Embedding(8, model.width, sparse=not is_reference)
        if model.spread:  # last, since the reference's has more parameters
            self.spread = SPREAD_LAYERS[model.spread][is_reference](model.width)
        self.ds_autotp_parsed = model.spread == "autotp"
        for name in model.frozen:
            self.layer(name).requires_grad_(False)

    def layer(self, name):
        return self.branches[name] if name in self.branches else getattr(self, name)

    def forward(self, x, target, route, fails_after=""):
        """Backward raises once it has passed the layer `fails_after`."""
        run = self.branches.run if self.model.leaf == "never called" else self.branches
        if self.model.oddity == "sparse":
            x = x + self.table((x[:, 0].abs() * 5).long() % 8)
        if self.model.spread:
            x = x + self.spread(x)
        hidden = run(self.stem(x).tanh(), route, fails_after)
        hidden = hidden["hidden"] if isinstance(hidden, dict) else hidden
        if fails_after == "head" and hidden.requires_grad:
            hidden.register_hook(_fail)
        logits = self.head(hidden)
        if self.model.oddity == "empty":
            logits = logits + self.nothing(hidden).sum()
        loss = (logits - target).float().square().mean()
        outputs = {"loss": loss, "logits": logits}
        return {"loss": loss, "dict": outputs, "object": SimpleNamespace(**outputs)}[self.model.returns]


def loss_in(output):
    return output if torch.is_tensor(output) else output["loss"] if isinstance(output, dict) else output.loss
