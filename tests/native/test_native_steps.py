"""Ranks out of step on the native transport, where only the hosts can find that out in time."""

import ctypes
import threading
import time
from unittest import mock

import pytest
import torch.distributed as dist
from fake.rig import LIBRARY, on_fake_gpus
from out_of_step import make_every_mistake
from ranks import PATIENCE
from transfers import hasty_group
from watched_cases import WatchedCase, fix_costs

import smartmoe
from smartmoe.transport import hosts, waiting
from smartmoe.transport.interface import TransportError


def backwards_that_differ(gpu):
    fix_costs()
    waiting.LOOK_SECONDS = 0.02  # so that ranks also decline while they merely wait
    make_every_mistake(WatchedCase((9, 4, 7), settings={"chunks": 2}))


def test_backwards_that_differ_never_reach_nccl():
    on_fake_gpus(3, backwards_that_differ)


def without_gloo(gpu):
    fix_costs()
    unreachable = mock.patch.object(hosts.dist, "ProcessGroupGloo", side_effect=RuntimeError("no route"))
    with unreachable, pytest.warns(UserWarning, match="no route. Set GLOO_SOCKET_IFNAME"):
        WatchedCase((9, 4)).check()


def test_training_goes_on_where_gloo_cannot_connect():
    on_fake_gpus(2, without_gloo)


def pause(gpu):
    """The fake holds back the end of every transfer, as a peer that has yet to come would."""
    fix_costs()
    case, held_back = WatchedCase((5, 5)), ctypes.c_bool.in_dll(ctypes.CDLL(LIBRARY), "never_ready")
    layer = smartmoe.RoutedExperts(case.module(2 * dist.get_rank(), 2), hasty_group(PATIENCE))
    case.check_inference(layer)
    with smartmoe.serving(layer):
        held_back.value, began = True, time.monotonic()
        threading.Timer(1.5 * PATIENCE, setattr, (held_back, "value", False)).start()
    assert time.monotonic() - began > PATIENCE
    case.check_inference(layer)
    held_back.value = True
    with pytest.raises(TransportError, match="within the group's timeout"):
        case.check_inference(layer)


def test_the_timeout_is_suspended_only_while_serving():
    on_fake_gpus(2, pause, in_step=False)
