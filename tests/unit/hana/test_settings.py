"""The messages of the settings' range checks."""

import pytest

from hana.errors import InvalidInput
from hana.settings import require_range


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(0.0001, 0.5, "0.0001 and 0.5"), (-20.0, 0, "-20 and 0"), (2, 2**63, f"2 and {2**63}")],
)
def test_range_error_prints_its_bounds_as_written(low, high, expected):
    with pytest.raises(InvalidInput, match=f"^x must be between {expected}, not 1$"):
        require_range("x", 1, low, high)
