"""Things that a model may do to its hidden values: right ones, ones that are meant, and faults."""

import functools
import random
import re

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

WORDS, WIDTH, ROWS, LENGTH = 24, 32, 4, 6


class Host(nn.Module):
    """`change(self, hidden)` comes in the middle."""

    def __init__(self, change):
        super().__init__()
        self.change = change
        self.embed, self.stem = nn.Embedding(WORDS, WIDTH, padding_idx=0), nn.Linear(WIDTH, WIDTH)
        self.inner, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WORDS)
        nn.init.normal_(self.embed.weight)  # the padding row too, as in a trained model
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        hidden = self.change(self, self.stem(self.embed(ids)))
        return F.cross_entropy(self.head(self.inner(hidden).tanh()).float().flatten(0, 1), ids.flatten())


def function(forward, backward, name="Custom"):
    """`backward` gets the gradient, and what `forward` was given."""

    def forward_and_save(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        return forward(*inputs)

    members = {"forward": forward_and_save, "backward": lambda ctx, gradient: backward(gradient, *ctx.saved_tensors)}
    return type(name, (Function,), {key: staticmethod(each) for key, each in members.items()}).apply


def on_hidden(change):
    return lambda model, hidden: change(hidden)


def in_numpy(compute, *tensors):
    """As far out of torch's sight as a GPU kernel."""
    return torch.from_numpy(compute(*(each.detach().float().cpu().numpy() for each in tensors))).to(tensors[0])


def behind_torchs_back(target, values):
    """Writes as a compiled extension does, where no mode sees it."""
    with torch._C.DisableTorchFunction():
        return target.copy_(values)


def unseen_sine(x):
    with torch._C.DisableTorchFunction():
        return x.sin()


def sine(forward=torch.sin, factor=1.0):
    return function(forward, lambda gradient, x: (factor * gradient.float() * x.float().cos()).to(x.dtype), "Sine")


def noisy_sine(x):
    random.random(), np.random.rand(), torch.rand(3, device=x.device)
    return in_numpy(np.sin, x)


def only_in(dtypes):
    def forward(x):
        assert x.dtype in dtypes
        return in_numpy(np.sin, x)

    return forward


def affine(bias_factor):
    def backward(gradient, x, weight, bias):
        rows = gradient.flatten(0, 1)
        return gradient @ weight, rows.T @ x.flatten(0, 1), bias_factor * rows.sum(0)

    apply = function(F.linear, backward, "Affine")
    return lambda model, hidden: apply(hidden, model.stem.weight, model.stem.bias)


class Counting(Function):
    """A kernel that updates a buffer which it is given."""

    @staticmethod
    def forward(ctx, x, calls):
        calls.add_(1)
        return in_numpy(lambda values: 2 * values, x)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient, None


class Recomputing(Function):
    """A checkpoint of the model's own."""

    @staticmethod
    def forward(ctx, run, factor, x):
        ctx.run, ctx.factor, ctx.x = run, factor, x
        return run(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            result = ctx.run(x)
        torch.autograd.backward(result, ctx.factor * gradient)
        return None, None, x.grad


@functools.lru_cache(maxsize=None)
def custom_operator(factor):
    @torch.library.custom_op(f"deep_cases::sine{int(factor * 100)}", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return in_numpy(np.sin, x)

    operator.register_autograd(
        lambda ctx, gradient: factor * gradient * ctx.saved_tensors[0].cos(),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return operator


def summed(x):
    dist.all_reduce(x := x.clone())
    return x


def gathered(x):
    dist.all_gather(parts := [torch.empty_like(x) for _ in range(dist.get_world_size())], x.contiguous())
    return parts


def spliced(x):
    return torch.cat([x if rank == dist.get_rank() else part for rank, part in enumerate(gathered(x))])


def exchanged(x):
    """Each rank keeps one half of its rows, and gets the other from its peer."""
    dist.all_to_all_single(others := torch.empty_like(x), x.contiguous(), async_op=True).wait()
    return torch.cat([x, others.sin()])


def gather_function(reduce):
    return function(
        lambda x: torch.cat(gathered(x)), lambda g, x: reduce(g).chunk(dist.get_world_size())[dist.get_rank()], "Gather"
    )


def attending_to(gather):
    """Each rank's positions attend to those of all ranks."""

    def change(model, hidden):
        keys = gather(hidden).flatten(0, 1)
        return (hidden @ keys.T / WIDTH).softmax(-1) @ keys * 8

    return change


def stable_softmax(model, hidden):
    dist.all_reduce(largest := hidden.detach().amax(), dist.ReduceOp.MAX)
    return (hidden - largest).softmax(-1) * WIDTH


def logged(model, hidden):
    dist.all_reduce(hidden.mean())
    return hidden


def written_in_place(model, hidden):
    hidden = hidden.clone()
    hidden[:, 0] = hidden[:, 1] * 2
    hidden[..., :4].mul_(3).neg_()
    return hidden.transpose(0, 1).add_(1).transpose(0, 1).masked_fill_(hidden > 2, 0)


def assembled(model, hidden):
    whole = hidden.new_zeros(hidden.shape)
    whole[:2], whole[2:] = hidden[2:], hidden[:2].sin()
    return whole


def written_twice(model, hidden):
    """Torch gives the gradient to each of the values that compete for a place."""
    places, whole = torch.tensor([0, 1, 0, 0], device=hidden.device), hidden.sin()
    whole[places] = hidden
    return whole + torch.zeros_like(hidden).scatter(0, places[:, None, None].expand_as(hidden), hidden)


@torch.jit.script
def scripted(x):
    return x.sin() * 2 + x


class WithPrediction(Function):
    """Rounds only on the side."""

    @staticmethod
    def forward(ctx, x):
        ctx.mark_non_differentiable(best := x.argmax(-1))
        return 2 * x, best

    @staticmethod
    def backward(ctx, gradient, _):
        return 3 * gradient


def rotated(model, hidden):
    pairs = torch.view_as_complex(hidden.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * (pairs.conj().abs() * 1j).exp()).flatten(-2).to(hidden.dtype)


def attention(model, hidden):
    heads = hidden.unflatten(-1, (2, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2, is_causal=True).transpose(1, 2).flatten(2)


def masked(model, hidden):
    scores = hidden.masked_fill(torch.arange(WIDTH, device=hidden.device) < 5, -torch.inf)
    return (3 * scores).log_softmax(-1).exp() * WIDTH


def view_without_a_graph(model, hidden):
    with torch.no_grad():
        weight = model.stem.weight.t()
    return hidden @ weight.t().t()


def hooked(model, hidden):
    hidden.register_hook(lambda gradient: gradient.sign() * 1e-3)
    return hidden


def with_hooks_on_weights(model, hidden):
    if not model.stem.weight._backward_hooks or not hasattr(model, "has_hooks"):
        model.has_hooks = model.stem.weight.register_hook(lambda gradient: 3 * gradient)
        model.inner.register_full_backward_hook(lambda module, inputs, outputs: (-inputs[0],))
    return hidden


def own_generator(model, hidden):
    generator = vars(model).setdefault("generator", torch.Generator(hidden.device).manual_seed(1))
    return torch.normal(hidden, 0.1, generator=generator) + hidden


def block(model, change=torch.sin):
    return lambda hidden: F.dropout(change(model.stem(hidden)), 0.2) + hidden


def checkpointed(change=torch.sin, **options):
    return lambda model, hidden: checkpoint(block(model, change), hidden, **options)


def selectively(model, hidden):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return checkpoint(block(model), hidden, use_reentrant=False, context_fn=contexts)


def recomputed(factor=1.0, change=torch.sin):
    return lambda model, hidden: Recomputing.apply(lambda x: change(model.stem(x)), factor, hidden)


def fused_encoder(model, hidden):
    """A frozen encoder layer takes torch's fused path, which rounds in its own way."""
    layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True).to(hidden).eval()
    with torch.no_grad():
        target = layer(hidden)
    return hidden + target


def overwritten(model, hidden):
    result = hidden.exp()
    kept = result * 1
    result.data.mul_(10)
    return kept


REVERSAL = function(lambda x: x.view_as(x), lambda gradient, x: -gradient, "Reversal")
ROUNDING = function(lambda x: (x / x.abs().max() * 7).round() * x.abs().max() / 7, lambda gradient, x: gradient)

RIGHT = {
    "plain": on_hidden(torch.sin),
    "written_in_place": written_in_place,
    "assembled": assembled,
    "written_twice": written_twice,
    "scripted": on_hidden(scripted),
    "complex_numbers": rotated,
    "attention_with_dropout": attention,
    "masked_by_infinity": masked,
    "no_forward_mode": lambda model, hidden: hidden + torch.cdist(hidden.float(), hidden.float() + 1).mean().to(hidden),
    "own_generator": own_generator,
    "fused_encoder": fused_encoder,
    "detached": on_hidden(lambda x: x * x.detach().sigmoid() + (x.round() - x).detach() + x.data + x.max().item()),
    "view_without_a_graph": view_without_a_graph,
    "function": on_hidden(sine()),
    "function_with_weights": affine(1),
    "kernel": on_hidden(sine(noisy_sine)),
    "kernel_for_half_precision": lambda model, hidden: sine(only_in([hidden.dtype]))(hidden),
    "kernel_beside_torch": on_hidden(sine(lambda x: unseen_sine(x) - x + x)),
    "kernel_in_place": on_hidden(sine(lambda x: behind_torchs_back(x.clone(), unseen_sine(x)))),
    "kernel_into_empty": on_hidden(sine(lambda x: behind_torchs_back(torch.empty_like(x), unseen_sine(x)))),
    "kernel_with_a_buffer": lambda model, hidden: Counting.apply(hidden, model.calls),
    "custom_operator": lambda model, hidden: custom_operator(1.0)(hidden),
    "gather_function": attending_to(gather_function(summed)),
    "torchs_gather": attending_to(lambda x: torch.cat(differentiable.all_gather(x))),
    "torchs_sum": on_hidden(lambda x: x - differentiable.all_reduce(x.mean((0, 1)))),
    "detached_gather": attending_to(lambda x: torch.cat(gathered(x.detach()))),
    "stable_softmax": stable_softmax,
    "logged": logged,
    "reentrant_checkpoint": checkpointed(sine(), use_reentrant=True),
    "checkpoint": checkpointed(sine(), use_reentrant=False),
    "selective_checkpoint": selectively,
    "own_checkpoint": recomputed(),
}
MEANT = {
    "reversal": on_hidden(REVERSAL),
    "reversal_in_a_checkpoint": checkpointed(REVERSAL, use_reentrant=True),
    "rounding": on_hidden(ROUNDING),
    "rounding_kernel": on_hidden(function(functools.partial(in_numpy, np.sign), lambda gradient, x: gradient)),
    "through_integers": on_hidden(function(lambda x: (x * 4).int().to(x) * x.std(), lambda gradient, x: gradient / 2)),
    "clamp": on_hidden(function(lambda x: x.clamp(-0.3, 0.3), lambda gradient, x: gradient)),
    "hook": hooked,
    "hooks_on_weights": with_hooks_on_weights,
}
# With the kind of mismatch, and words from its cause.
FAULTY = {
    "function": (on_hidden(sine(factor=0.5)), "custom-backward", "Sine"),
    "function_with_weights": (affine(8), "custom-backward", "Affine"),
    "kernel": (on_hidden(sine(noisy_sine, 2.0)), "custom-backward", "Sine"),
    "kernel_for_half_precision": (lambda _, x: sine(only_in([x.dtype]), 1.5)(x), "custom-backward", "Sine"),
    "with_a_prediction": (on_hidden(lambda x: WithPrediction.apply(x)[0]), "custom-backward", "WithPrediction"),
    "custom_operator": (lambda model, hidden: custom_operator(0.5)(hidden), "custom-backward", "deep_cases::sine50"),
    "in_a_reentrant_checkpoint": (checkpointed(sine(factor=0.5), use_reentrant=True), "custom-backward", "Sine"),
    "in_a_checkpoint": (checkpointed(sine(factor=0.5), use_reentrant=False), "custom-backward", "Sine"),
    "own_checkpoint": (recomputed(factor=2.0), "custom-backward", "Recomputing"),
    "gather": (attending_to(spliced), "slope", "tests/deep_cases.py:"),
    "all_to_all": (attending_to(exchanged), "slope", "carries no gradient"),
    "gather_in_a_checkpoint": (
        checkpointed(functools.partial(attending_to(spliced), None), use_reentrant=True),
        "slope",
        "carries no gradient",
    ),
    "gather_that_only_slices": (attending_to(gather_function(torch.clone)), "slope", "Gather, which communicates"),
    "sum": (on_hidden(lambda x: x - summed(x.mean((0, 1)))), "slope", "carries no gradient"),
    "overwritten": (overwritten, "slope", ".data"),
}
COMMUNICATING = {name for name in (*RIGHT, *FAULTY) if re.search("gather|sum|all_to_all|stable_softmax|logged", name)}
