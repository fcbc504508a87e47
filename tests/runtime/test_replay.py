"""Ops that launch their kernels themselves choose the right card. The cards here are stand-ins."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from vendorfuse.lowering.runtime import replay


class OnSecondCard(torch.Tensor):
    device = torch.device("cuda", 1)


@pytest.fixture
def machine():
    """Card 0 is current. `seen` lists which card was at each allocation and launch."""
    state = SimpleNamespace(current=0, seen=[])

    @contextlib.contextmanager
    def device_index(index):
        with mock.patch.object(state, "current", index):
            yield

    def empty(sizes, strides, dtype):
        state.seen.append(("allocation", state.current))
        return torch.empty_strided(sizes, strides, dtype=dtype)

    with (
        mock.patch.object(torch.accelerator, "device_index", device_index, create=True),
        mock.patch.object(replay, "current_device_index", lambda: state.current),
        mock.patch.object(replay, "allocator", lambda _: empty),
    ):
        yield state


def test_a_replay_allocates_and_launches_on_its_tensors_card_and_restores_the_current_one(machine):
    def double(x, out):
        machine.seen.append(("launch", machine.current))
        torch.mul(x, 2, out=out)

    x, out = torch.ones(4).as_subclass(OnSecondCard), torch.empty(4)
    recorded = replay._Replay([replay.TorchCall(double, (x, out))], [x], [out])
    assert machine.current == 0
    (again,) = recorded([torch.full((4,), 3.0)])
    assert machine.seen == [("launch", 1), ("allocation", 1), ("launch", 1)] and machine.current == 0
    assert out.tolist() == [2] * 4 and again.tolist() == [6] * 4


def test_two_cards_do_not_share_a_replay():
    x = torch.ones(4)
    other = x.view(4)
    assert replay._signature([x]) == replay._signature([other])
    other.get_device = lambda: 1
    assert replay._signature([x]) != replay._signature([other])
