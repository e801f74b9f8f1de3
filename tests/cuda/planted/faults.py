"""Deliberate failures for testing scripts/check_gpu. pytest collects this file only by name."""

import os
import signal
import threading

import pytest
import torch

import stn.functional as SF


def test_planted_failure(gpu):
    assert SF.flip(torch.arange(2, device=gpu), [0]).tolist() == [0, 1], "planted"


def test_planted_hang(gpu):
    threading.Event().wait()


def test_planted_crash(gpu):
    os.kill(os.getpid(), signal.SIGKILL)


def test_planted_skip(gpu):
    pytest.skip("planted")


def test_planted_lack_of_memory(gpu):
    raise torch.OutOfMemoryError
