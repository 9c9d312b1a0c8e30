"""The network that a `Model` describes."""

import functools
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class InjectedFailure(MemoryError):
    pass


def _fail(gradient):
    raise InjectedFailure


class Branches(nn.ModuleDict):
    def __init__(self, model):
        super().__init__({name: nn.Linear(model.width, model.width) for name in "abc"})
        self.model = model

    def run(self, hidden, route, fails_after):
        for name in route:
            if name == fails_after and hidden.requires_grad:
                hidden.register_hook(_fail)
            layer = self[name]
            if self.model.checkpoint:
                layer = functools.partial(checkpoint, layer, use_reentrant=self.model.checkpoint == "reentrant")
            hidden = hidden + layer(hidden).tanh()
        return hidden

    def forward(self, *args):
        return {"hidden": self.run(*args)} if self.model.leaf == "dict" else self.run(*args)


class Network(nn.Module):
    def __init__(self, model):
        super().__init__()
        torch.manual_seed(0)
        self.model = model
        self.stem = nn.Linear(model.width, model.width)
        self.branches = Branches(model)
        self.head = nn.Linear(model.width, model.width)
        if model.tied:
            self.head.weight = self.stem.weight
        for name in model.frozen:
            self.layer(name).requires_grad_(False)

    def layer(self, name):
        return self.branches[name] if name in self.branches else getattr(self, name)

    def forward(self, x, target, route, fails_after=""):
        """Backward raises once it has passed the layer `fails_after`."""
        run = self.branches.run if self.model.leaf == "never called" else self.branches
        hidden = run(self.stem(x).tanh(), route, fails_after)
        hidden = hidden["hidden"] if isinstance(hidden, dict) else hidden
        if fails_after == "head" and hidden.requires_grad:
            hidden.register_hook(_fail)
        logits = self.head(hidden)
        loss = (logits - target).float().square().mean()
        outputs = {"loss": loss, "logits": logits}
        return {"loss": loss, "dict": outputs, "object": SimpleNamespace(**outputs)}[self.model.returns]


def loss_in(output):
    return output if torch.is_tensor(output) else output["loss"] if isinstance(output, dict) else output.loss
