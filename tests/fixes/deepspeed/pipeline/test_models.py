"""Models of every kind that DeepSpeed's pipeline gets wrong, alone and with its other features."""

import dataclasses
import functools
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from support import assert_proves, assert_right, require
from torch.utils.checkpoint import checkpoint

from ds_gradfix.boundary.transport import DistributedTransport
from ds_gradfix.fixes import DEEPSPEED
from ds_gradfix.verify.fixtures.deepspeed import pipeline_models as m
from ds_gradfix.verify.fixtures.deepspeed.pipeline import Pipeline
from ds_gradfix.verify.fixtures.deepspeed.pipeline_models import Layer, Table, constant, pair

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _deepspeed():
    require(DEEPSPEED)


class CachedTable(Layer):
    def __init__(self):
        super().__init__(lambda hidden: (hidden, self.table))
        self.register_buffer("table", torch.linspace(0.5, 1.5, m.WIDTH))


def thaw_first_layer(step, layers):
    if step == 1 and 0 in layers:
        layers[0].requires_grad_(True)


def integer_before_float():
    first = Layer(lambda h: (h, constant(h).long(), h.sin()))
    return [first, Layer(lambda h, i, s: (h, i, s * h)), Layer(lambda h, i, s: h + i * s)]


MODELS = {
    "rotary_four_stages": Pipeline(m.rotary, stages=4),
    "sometimes_used": Pipeline(pair(lambda h, n: (h, h.sin(), n), lambda h, s, n: h + s if n % 2 else h), m.numbered),
    "sometimes_constant": Pipeline(pair(lambda h, n: (h, h.sin() if n % 2 else constant(h)), torch.mul), m.numbered),
    "unused_with_infinite_derivative": Pipeline(pair(lambda h: (h, (0 * h).sqrt()), lambda h, unused: h)),
    "same_tensor_twice": Pipeline(pair(lambda h: (h, h), torch.mul)),
    "cached_buffer": Pipeline(lambda: [CachedTable(), Layer(torch.mul)]),
    "transposed": Pipeline(pair(lambda h: h.transpose(0, 1), lambda h: h.transpose(0, 1))),
    "integer_before_float": Pipeline(integer_before_float, stages=3),
    "complex": Pipeline(pair(lambda h: (h, torch.polar(constant(h), h).conj()), lambda h, z: h + z.imag)),
    "nested": Pipeline(pair(lambda h: (h, None, (constant(h), [h.sin()])), lambda h, _, r: h * r[0] + r[1][0])),
    "dict": Pipeline(pair(lambda h: {"hidden": h, "skip": h.sin(), "scale": 0.5}, lambda h, s, k: h + k * s)),
    "frozen_embedding": Pipeline(lambda: [Table(frozen=True), *m.plain(3)], m.tokens),
    "thawed_later": Pipeline(m.frozen_first_stage, m.tokens, before_step=thaw_first_layer),
    "cut_downstream": Pipeline(lambda: [Layer(), Layer(torch.detach), Layer()], stages=3),
}
TORCH_REENTRANT = {"activation_checkpoint_func": functools.partial(checkpoint, use_reentrant=True)}
CHECKPOINTS = {
    "plain": {},
    "reentrant": {"config": m.REENTRANT},
    "non_reentrant": {"config": m.NON_REENTRANT},
}


@pytest.mark.parametrize("checkpoints", CHECKPOINTS)
@pytest.mark.parametrize("model", MODELS)
def test_model(model, checkpoints):
    assert_right(DEEPSPEED, replace(MODELS[model], **CHECKPOINTS[checkpoints]).fixture(model))


@pytest.mark.parametrize("model", ["frozen_embedding", "nested", "complex"])
def test_the_modules_own_checkpoint_function(model):
    options = {"activation_checkpoint_interval": 2, **TORCH_REENTRANT}
    assert_right(DEEPSPEED, replace(MODELS[model], module_options=options).fixture(model))


@dataclasses.dataclass(frozen=True)
class Stream:
    hidden: torch.Tensor


class Unwrap(Layer):
    def forward(self, stream):
        return super().forward(stream.hidden)


def test_a_dataclass_between_checkpointed_layers():
    assert_right(DEEPSPEED, Pipeline(lambda: [Layer(Stream), Unwrap(), *m.plain(2)], config=m.REENTRANT).fixture("x"))


def test_a_stage_may_change_its_input_in_place():
    large = functools.partial(m.floats, length=2000)
    for batch in (m.floats, large):
        assert_right(DEEPSPEED, Pipeline(lambda: [Layer(), Layer(torch.neg), torch.relu_, Layer()], batch).fixture("x"))


@pytest.mark.parametrize(
    "pipeline",
    [
        Pipeline(m.plain, stages=4),
        Pipeline(m.plain, lambda number: m.floats(number, length=1024), stages=4),
        Pipeline(m.plain, lambda number: m.floats(number, length=1024), config=m.REENTRANT),
        Pipeline(m.plain, replicas=2, config=m.ZERO1),
        # Clipping would hide stock's wrong scale, so these two do not accumulate.
        Pipeline(m.plain, replicas=2, config=m.ZERO1, clip=0.05, accumulation=1),
        Pipeline(m.plain, config=m.REENTRANT),
        Pipeline(m.plain, config=m.NON_REENTRANT),
        Pipeline(m.plain, stages=1, clip=0.05, accumulation=1),
        Pipeline(m.plain, accumulation=1),
        Pipeline(pair(lambda h: (h, h > 0), torch.mul)),
    ],
)
def test_jobs_that_stock_gets_right_keep_every_bit(pipeline):
    assert_proves(DEEPSPEED, pipeline.fixture("healthy"))


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part, group):
        ctx.group, parts = group, [torch.empty_like(part) for _ in range(2)]
        dist.all_gather(parts, part.contiguous(), group=group)
        return torch.cat(parts, -1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.chunk(2, -1)[dist.get_rank(ctx.group)], None


class Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, group):
        ctx.group = group
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        dist.all_reduce(gradient, group=ctx.group)
        return gradient, None


def sharded_rows(shards_cross, config, clip, device):
    """Column-parallel layers. With `shards_cross`, the ranks of the first stage each send their own columns."""
    whole = Pipeline(lambda: [Layer(lambda h: (h, constant(h))), Layer(torch.mul)], slices=2, config=config, clip=clip)
    half = dist.get_rank() % 2

    def shard(step, engine):
        if step:
            return
        (layer,) = engine.module.forward_funcs
        group, linear, first = engine.grid.get_slice_parallel_group(), layer.linear, engine.is_first_stage()
        for parameter in linear.parameters():
            parameter.data, parameter.tensor_model_parallel = parameter.data.chunk(2)[half].clone(), True

        def forward(x):
            x = Gather.apply(x, group) if shards_cross and not first else x
            part = torch.nn.functional.linear(Shared.apply(x, group), linear.weight, linear.bias)
            return part if shards_cross and first else Gather.apply(part, group)

        linear.forward = forward
        if shards_cross and first:
            layer.rule = lambda part: (part, constant(torch.cat([part, part], -1)))

    engine, layers = whole.start()
    loss = replace(whole, with_engine=shard).train(engine, layers, range(2))
    before, after, wanted_loss = whole.reference(device)
    (index,) = layers
    rows = [("loss", loss, wanted_loss)]
    for name, got in layers[index].named_parameters():
        start, end = (weights[f"{index}.{name}"].chunk(2)[half] for weights in (before, after))
        rows.append((name, got - start, end - start))
    return rows


@pytest.mark.parametrize(
    ("activations", "gradients", "clip"),
    [(False, False, 0.0), (False, True, 0.0), (True, False, 0.0), (True, True, 0.0), (True, True, 0.05)],
)
@pytest.mark.parametrize("model", ["two_streams", "odd_size", "sharded", "shards_cross"])
def test_tensor_parallelism(model, activations, gradients, clip):
    config = {"pipeline": {"pipe_partitioned": activations, "grad_partitioned": gradients}}
    layers = {"two_streams": m.two_streams, "odd_size": lambda: [Layer(lambda h: (h[0, :, :7], h)), Padded()]}.get(
        model
    )
    fixture = Pipeline(layers, slices=2, config=config, clip=clip).fixture(model)
    if layers is None:
        fixture = fixture._replace(run=functools.partial(sharded_rows, model == "shards_cross", config, clip))
    assert_right(DEEPSPEED, fixture)


class Padded(Layer):
    def forward(self, inputs):
        return super().forward(inputs[1] + torch.nn.functional.pad(inputs[0], (0, 1)))


def nested_streams():
    middle = [Layer(lambda h, r: (h * r["table"], {**r, "skip": r["skip"] + h})) for _ in range(2)]
    first = Layer(lambda h: (h, {"table": constant(h), "skip": h.sin(), "none": None}))
    return [first, *middle, Layer(lambda h, r: h + r["skip"])]


@pytest.mark.parametrize(
    "pipeline",
    [
        Pipeline(nested_streams, lambda n: m.floats(n, 2 + n % 3)),
        Pipeline(m.rotary, clip=0.05),
        Pipeline(m.frozen_first_stage, m.tokens, config=m.ZERO1),
        Pipeline(m.tied, m.tokens, config=m.REENTRANT),
        Pipeline(lambda: [*m.rotary()[:3], *m.rotary()[1:]], stages=3),
    ],
)
def test_dual_pipe(pipeline):
    def evaluate(step, engine):
        engine.eval_batch(dual.batches(step))

    dual = replace(pipeline, module_class="DualPipeVModule", accumulation=7, with_engine=evaluate)
    assert_right(DEEPSPEED, dual.fixture("dual", runs_on=">=0.19.8"))


@pytest.mark.parametrize(
    "pipeline",
    [
        Pipeline(m.rotary, functools.partial(m.floats, length=1024), stages=4),
        Pipeline(nested_streams, lambda n: m.floats(n, 2 + n % 3), stages=4, config=m.REENTRANT),
        Pipeline(m.frozen_first_stage, m.tokens),
        Pipeline(m.two_streams, slices=2),
        Pipeline(nested_streams, module_class="DualPipeVModule", accumulation=5),
    ],
    ids=["large", "nested", "frozen", "sliced", "dual"],
)
def test_the_route_of_gpu_tensors_gives_the_same_bits(pipeline, monkeypatch):
    """CPU tensors stand in for them: they travel behind the frames, on the job's own group."""
    fixture = pipeline.fixture("route", runs_on=">=0.19.8" if pipeline.module_class == "DualPipeVModule" else "")
    in_frames = assert_right(DEEPSPEED, fixture)
    monkeypatch.setattr(DistributedTransport, "is_on_host", lambda self, tensor: False)
    assert assert_right(DEEPSPEED, fixture).digests == in_frames.digests


def masked():
    first = Layer(lambda h: (h, constant(h), constant(h) > 2))
    return [first, Layer(lambda h, table, mask: (h * table).masked_fill(mask, 0))]


@pytest.mark.parametrize("flag", ["has_attention_mask", "has_bool_tensors"])
def test_bool_mask_flags(flag):
    assert_right(DEEPSPEED, Pipeline(masked, with_engine=lambda _, engine: setattr(engine, flag, True)).fixture(flag))


def test_evaluation_between_steps():
    def evaluate(step, engine):
        batches = [m.floats(number, 5) for number in range(3)]
        loss, logits = engine.eval_batch(iter(batches), return_logits=True)
        with torch.inference_mode():
            assert engine.eval_batch(iter(batches)) == loss
        assert not engine.is_last_stage() or logits.shape == batches[0][1].shape
        with pytest.raises(StopIteration):
            engine.eval_batch(iter([]))

    assert_right(DEEPSPEED, Pipeline(m.rotary, config=m.REENTRANT, with_engine=evaluate).fixture("evaluation"))
