import doctest

import pytest

from stn.functional import _padding, _sampling


@pytest.mark.parametrize("module", [_padding, _sampling])
def test_docstring_examples(module):
    results = doctest.testmod(module)
    assert results.attempted > 0 and results.failed == 0
