"""What can cross a stage, what it costs, and what is refused."""

import collections
import dataclasses
import json
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from strict_transport import Network
from torch.utils._pytree import tree_flatten

from ds_gradfix import BoundaryError
from ds_gradfix.boundary import description, frames
from ds_gradfix.boundary.stage import Stage

Pair = collections.namedtuple("Pair", "left right")
DTYPES = [
    getattr(torch, name)
    for name in ["float32", "float64", "float16", "bfloat16", "complex64", "int64", "int16", "uint8", "bool"]
]
PLACES = {"host": lambda tensor: True, "device": lambda tensor: False, "both": lambda tensor: tensor.dim() % 2 == 0}


def cross(values, on_host, use=lambda value: None):
    """Send each value from rank 0 to rank 1, and whatever gradients `use` leaves back. Returns what arrived."""

    def work(rank, transport):
        stage, arrived = Stage(transport, f"stage {rank}"), []
        for value in values:
            if rank == 0:
                stage.send_activations(0, 1, value)
                stage.commit()
                stage.receive_gradients(0, 1, arrived.append)
            else:
                stage.receive_activations(0, 0, lambda arrival: arrived.append(arrival.clone()))
                stage.commit()
                use(arrived[-1])
                stage.send_gradients(0, 0)
            stage.commit()
        stage.finish()
        return arrived

    network = Network(2)
    seeds, received = network.run(work, on_host)
    return received, seeds, network.sent


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from(DTYPES))
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 5]), max_size=4) | st.just([130, 130]))
    tensor = (torch.arange(torch.Size(shape).numel()).view(shape) % 7).to(dtype)
    tensor.requires_grad_((dtype.is_floating_point or dtype.is_complex) and draw(st.booleans()))
    views = [lambda t: t, lambda t: t.conj(), lambda t: t.permute(draw(st.permutations(range(len(shape)))))]
    views += [lambda t: t[None].expand(2, *shape), lambda t: t[None][..., ::2]]
    return draw(st.sampled_from(views))(tensor)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers() | st.text(max_size=5)
VALUES = st.recursive(
    tensors() | SCALARS,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.builds(Pair, inner, inner),
        st.dictionaries(st.text(max_size=3) | st.integers(), inner, max_size=3),
        st.dictionaries(st.text(max_size=3), inner, max_size=3).map(collections.OrderedDict),
    ),
    max_leaves=8,
)


def assert_same(got, sent):
    if isinstance(sent, torch.Tensor):
        assert (got.dtype, got.shape, got.requires_grad) == (sent.dtype, sent.shape, sent.requires_grad)
        assert torch.equal(got, sent)
        return
    assert type(got).__name__ == type(sent).__name__
    if isinstance(sent, (tuple, list, dict)):
        assert len(got) == len(sent)
        for pair in zip(*((x.items() if isinstance(x, dict) else x) for x in (got, sent))):
            assert_same(*pair)
    else:
        assert repr(got) == repr(sent)


def differentiable(value):
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


def use_every_other(value):
    for tensor in differentiable(value)[::2]:
        tensor.backward(tensor.detach() + 1)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(VALUES, min_size=1, max_size=3), st.lists(st.integers(0, 2), max_size=6), st.sampled_from(list(PLACES)))
def test_any_sequence_of_values_arrives_whole(kinds, repeats, place):
    values = kinds + [kinds[index % len(kinds)] for index in repeats]
    received, seeds, _ = cross(values, PLACES[place], use_every_other)
    for sent, got, (outputs, gradients) in zip(values, received, seeds):
        assert_same(got, sent)
        assert [id(output) for output in outputs] == [id(tensor) for tensor in differentiable(sent)[::2]]
        assert all(torch.equal(gradient, output + 1) for output, gradient in zip(outputs, gradients))


def test_more_descriptions_than_are_remembered():
    values = [(number % 100, torch.ones(number % 100)) for number in range(250)]
    assert_same(cross(values, PLACES["host"])[0], values)


def test_equal_scalars_of_other_types_stay_apart():
    values = [(1,), (True,), (1.0,), (0.0,), (-0.0,), torch.Size([1])]
    assert_same(cross(values, PLACES["host"])[0], values)


@pytest.mark.parametrize("place", ["host", "device"])
def test_layout_is_kept_and_inputs_can_be_changed_in_place(place):
    sent = [torch.ones(size, 3, requires_grad=True).t() for size in (2, 20_000)]

    def use(value):
        assert [tensor.stride() for tensor in value] == [(1, 3)] * 2
        squared = value[0] * value[0]
        (squared.sum() + value[1].mul_(3).sum()).backward()

    _, [(_, gradients)], _ = cross([sent], PLACES[place], use)
    assert [gradient.unique().tolist() for gradient in gradients] == [[2], [3]]


def test_a_steady_stream_of_host_tensors_is_one_message_a_crossing():
    *_, sent = cross([(torch.ones(1000), torch.ones(10), None)] * 10, PLACES["host"])
    assert sent[0, 1, "frame"][4:] == [64 + 4032 + 64] * 8
    assert not sent[0, 1, "device"]


@pytest.mark.parametrize("rows", [4, 40_000])
def test_a_sparse_gradient_comes_back_dense(rows):
    def look_up(table):
        torch.nn.functional.embedding(torch.tensor([1]), table, sparse=True).sum().backward()

    _, (seeds,), _ = cross([torch.ones(rows, 2, requires_grad=True)], PLACES["device"], look_up)
    assert seeds.gradients[0].sum(1).tolist() == [0, 2] + [0] * (rows - 2)


def test_small_device_tensors_share_a_message():
    *_, sent = cross([(torch.ones(100_000), torch.ones(3), torch.ones(2).bool())], PLACES["device"])
    assert sent[0, 1, "device"] == [400_000, 128]


def test_no_device_value_is_read_on_the_host():
    """A meta tensor has no values, so reading one raises. Here they play the device's part at both ends."""
    from ds_gradfix.boundary.description import Description, TensorSpec
    from ds_gradfix.boundary.packing import Packing

    shapes = [(200, 200), (3,), (2, 2)]
    packing = Packing(
        Description(("tuple", (("tensor",),) * 3), tuple(TensorSpec(torch.float, s, (), True, False) for s in shapes))
    )
    messages = packing.pack([torch.empty(shape, device="meta") for shape in shapes], memoryview(b""), "meta")
    received, buffers = packing.allocate(memoryview(b""), "meta")
    packing.unpack(received, buffers)
    assert [message.shape for message in messages] == [buffer.shape for buffer in buffers] == [(160_000,), (128,)]


@dataclasses.dataclass
class Custom:
    hidden: torch.Tensor


def nested(depth):
    return [nested(depth - 1)] if depth else None


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ((torch.ones(1), {"a": [0, Custom(None)]}), r"stage 0 cannot send output\[1\]\['a'\]\[1\].*type .*Custom"),
        ({(1, 2): None}, "a dict with a key of type tuple"),
        ({1, 2}, r"cannot send output to.*builtins\.set"),
        ([torch.ones(2).to_sparse()], r"output\[0\].*sparse_coo"),
        (torch.empty(1, device="meta"), "a meta tensor"),
        (nested(33), "nested more than 32 deep"),
        ("x" * (1 << 20), "the limit is 1048576"),
    ],
    ids=lambda case: type(case).__name__,
)
def test_a_value_that_cannot_cross_is_named(value, message):
    with pytest.raises(BoundaryError, match=message):
        cross([value], PLACES["host"])


def test_the_deepest_allowed_value_crosses():
    assert cross([nested(32)], PLACES["host"])[0] == [nested(32)]


def text_of(skeleton=("tensor",), dtype="torch.float32", shape=(2,), order=(), requires_grad=False, twins=()):
    return json.dumps([skeleton, [[dtype, shape, order, requires_grad, True]], twins, None]).encode()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (text_of()[:-9], "cut short"),
        (b" " * (description.MAX_BYTES + 1), "the limit is"),
        (b"[" * 100_000, "nested too deeply"),
        (text_of(json.loads('["list",[' * 40 + '["tensor"]' + "]]" * 40)), "more than 32 deep"),
        (text_of(["list", []]), "places for 0 tensors"),
        (text_of(["os.system", []]), "malformed"),
        (text_of(dtype="os.system"), "no dtype"),
        (text_of(shape=[-1]), "not a shape"),
        (text_of(shape=[1 << 30, 1 << 30]), "more than 1099511627776 elements"),
        (text_of(order=[1]), "not an order"),
        (text_of(dtype="torch.int64", requires_grad=True), "cannot require a gradient"),
        (text_of(twins=[1]), "does not list"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_a_bad_description_is_refused(text, message):
    with pytest.raises(BoundaryError, match=f"refused a description from rank 3: .*{message}"):
        description.decode(text, "rank 3")


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(text_of()) - 1), st.binary(max_size=3), st.integers(0, 3))
def test_a_garbled_description_is_refused_or_still_valid(start, inserted, removed):
    try:
        decoded = description.decode(text_of()[:start] + inserted + text_of()[start + removed :], "rank 3")
    except BoundaryError:
        return
    assert description.decode(description.encode(decoded, "rank 3"), "rank 3") == decoded


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ((b"GFX0", 0, 0, 64, 512), "garbled"),
        ((b"GFX3", 0, 0, 1 << 60, 512), "over the limit"),
        ((b"GFX3", 0, 1 << 30, 64, 512), "over the limit"),
        ((b"GFX3", 5, 0, 64, 512), "does not match its description"),
    ],
)
def test_a_bad_frame_is_refused(header, message):
    def work(rank, transport):
        if rank:
            return frames.Inbox(lambda frame: transport.receive_frame(0, frame), "rank 0").receive()
        data = bytearray(struct.pack("<4sIIQQ", *header).ljust(frames.SMALLEST_FRAME, b"\0"))
        return transport.send_frame(1, torch.frombuffer(data, dtype=torch.uint8)).wait()

    with pytest.raises(BoundaryError, match=f"refused a frame from rank 0: .*{message}"):
        Network(2).run(work, PLACES["host"])
