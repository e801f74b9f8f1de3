import torch

from stn.geometry import _numerics


def test_the_cache_keeps_what_is_in_use_within_its_budget(monkeypatch):
    monkeypatch.setattr(_numerics, "_cache", {})
    monkeypatch.setattr(_numerics, "_CACHE_BYTES", 10_000)
    like = torch.zeros(1)
    in_use = _numerics.constant(torch.ones, 3, like=like)
    for size in range(500, 600):
        assert _numerics.constant(torch.ones, size, like=like).sum() == size
        assert _numerics.constant(torch.ones, 3, like=like) is in_use
    assert sum(value.nbytes for value in _numerics._cache.values()) <= 10_000 + 4 * 600
