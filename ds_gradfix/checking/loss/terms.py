"""Read from a loss's graph what each target token weighs, and whether the script has divided the loss.

Only the gradients that pass through the graph are read. Unpacking a node's saved tensors could start a recomputation.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch

from ..hooks import Hooks
from ..ledger.doubts import Doubts

Node = Any  # of autograd's graph
_PICKS_TARGETS = ("NllLoss", "Gather", "Index")
# Kernels whose first result has one value for each token: Megatron's and Transformer Engine's, and then TRL's.
_GIVES_LOSSES = ("_VocabParallelCrossEntropy", "CrossEntropyFunction")
_GIVES_LOG_PROBABILITIES = ("ChunkedLogProbFunction", "_ChunkedLogProbFunction", "_LogProbEntropyFunction")
_IN_THE_MODEL = ("Mm", "Addmm", "Bmm", "Linear", "Convolution", "Embedding")
_CHANGES_NO_VALUE = ("View", "Alias", "ToCopy", "Clone", "Squeeze", "Unsqueeze", "Expand")


class PassWeights(NamedTuple):
    """Of one backward pass. The tensors stay on the device."""

    tokens: torch.Tensor | None  # their weights' sum, their number, the least and the greatest weight
    terms: int  # cross-entropies in the loss
    is_plain: bool  # no coefficient sets the tokens off against another term
    has_other_terms: bool
    divisor: torch.Tensor | None  # of the loss's last operation, if that is a division and no mean written out


class _Way(NamedTuple):
    """From the loss to a node."""

    node: Node
    is_picked: bool = False  # it has passed a choice of targets
    is_a_term: bool = False  # it has passed an addition
    has_coefficient: bool = False  # and after that a multiplication


def _is(node: Node, *kinds: str) -> bool:
    return str(node.name()).startswith(kinds)


def _inputs_of(node: Node) -> list[Node]:
    return [each for each, _ in node.next_functions if each is not None]


def _ends(root: Node) -> Iterator[tuple[_Way, bool]]:
    """Where the loss's own arithmetic ends, and whether it ends in a cross-entropy there."""
    ways, seen = [_Way(root)], set()
    while ways:
        if (way := ways.pop()) in seen:
            continue
        seen.add(way)
        node = way.node
        if _is(node, "LogSoftmax", *_GIVES_LOSSES, *_GIVES_LOG_PROBABILITIES):
            yield way, way.is_picked or not _is(node, "LogSoftmax")
        elif _is(node, *_IN_THE_MODEL) or not _inputs_of(node):
            yield way, False
        else:
            is_a_term = way.is_a_term or _is(node, "AddB", "SubB")
            has_coefficient = way.has_coefficient or (way.is_a_term and _is(node, "MulB"))
            is_picked = way.is_picked or _is(node, *_PICKS_TARGETS)
            ways += [_Way(each, is_picked, is_a_term, has_coefficient) for each in _inputs_of(node)]


def _computing(node: Node) -> Node:
    while _is(node, *_CHANGES_NO_VALUE) and _inputs_of(node):
        node = _inputs_of(node)[0]
    return node


def _terms_of(node: Node) -> list[Node]:
    terms, waiting = [], [node]
    while waiting:
        each = _computing(waiting.pop())
        waiting += _inputs_of(each) if _is(each, "AddB") else []
        terms += [] if _is(each, "AddB") else [each]
    return terms


def _divides_a_whole_loss(node: Node, by: int) -> bool:
    """A sum over samples, or one of `by` equal terms, is divided to make its mean."""
    if not _is(node, "DivB") or len(inputs := _inputs_of(node)) != 1:
        return False
    terms = _terms_of(inputs[0])
    is_a_mean = len(terms) == by and not any(_is(term, "MulB") for term in terms)
    return not (is_a_mean or all(_is(term, "SumB") for term in terms))


class Terms:
    """Made before a backward pass, and read after it. The framework divides the loss by `accumulation`."""

    def __init__(self, loss: torch.Tensor, accumulation: int, doubts: Doubts) -> None:
        self._hooks = Hooks(doubts)
        # The hooks must not refer to `self`: Python cannot collect a cycle through a graph.
        self._seen: list[tuple[int, torch.Tensor]] = []
        self._divisors: list[torch.Tensor] = []
        ends = list(_ends(loss.grad_fn))
        self.nodes = list(dict.fromkeys(way.node for way, is_token_loss in ends if is_token_loss))
        self._has_other_terms = any(way.node not in self.nodes for way, _ in ends)
        has_coefficient = any(way.has_coefficient for way, is_token_loss in ends if is_token_loss)
        self._is_plain = not (self._has_other_terms and has_coefficient)
        for number, node in enumerate(self.nodes):
            self._hooks.before_node(node, functools.partial(_note_tokens, self._seen, number, _reader_for(node)))
        if (
            accumulation > 1
            and loss.numel() == 1
            and _divides_a_whole_loss(last := _computing(loss.grad_fn), accumulation)
        ):
            self._hooks.after_node(last, functools.partial(_note_divisor, self._divisors))

    def weights(self, factor_at: Callable[[Node], torch.Tensor | float]) -> PassWeights:
        """`factor_at` leads from a node's gradient to its weight in this rank's mean over micro-batches."""
        self._hooks.remove()
        tokens = None
        if self._seen:
            rows = torch.stack([row for _, row in self._seen])
            factors = [torch.as_tensor(factor_at(self.nodes[number])).to(rows).reshape(()) for number, _ in self._seen]
            total, _, least, greatest = (rows * torch.stack(factors)[:, None]).T
            tokens = torch.stack([total.sum(), rows[:, 1].sum(), least.min(), greatest.max()])
        divisor = self._divisors[-1] if self._divisors else None
        return PassWeights(tokens, len(self.nodes), self._is_plain, self._has_other_terms, divisor)


def _reader_for(node: Node) -> Callable[[torch.Tensor], torch.Tensor]:
    """From the gradient that the node gets to its tokens' weights."""
    if not _is(node, "LogSoftmax"):
        return torch.positive if _is(node, *_GIVES_LOSSES) else torch.neg
    classes = (node._saved_dim + 2**63) % 2**64 - 2**63  # autograd hands a negative dimension over as unsigned
    return lambda gradient: gradient.sum(classes).neg()  # which holds with label smoothing too


def _note_tokens(seen: list[Any], number: int, read: Callable[[Any], Any], gradients: Sequence[Any]) -> None:
    if type(gradient := gradients[0]) is torch.Tensor and gradient.dim() and gradient.numel():
        weights = read(gradient.detach()).float()
        is_out = weights == 0
        bounds = weights.masked_fill(is_out, float("inf")).min(), weights.masked_fill(is_out, -float("inf")).max()
        seen.append((number, torch.stack([weights.sum(), (~is_out).sum().float(), *bounds])))


def _note_divisor(divisors: list[torch.Tensor], passed_on: Sequence[Any], received: Sequence[Any]) -> None:
    if passed_on[0] is not None and received[0] is not None:
        divisors.append((received[0].detach().float() / passed_on[0].detach().float()).reshape(()))
