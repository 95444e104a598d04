"""The rule that matches a user's label to a class."""

import datetime

import numpy as np
import pytest

from sqltree.model.labels import match_class_index


@pytest.mark.parametrize(
    ("classes", "label", "expected"),
    [
        (("A", "a"), "a", 1),
        (("No", "Yes"), "YES", 1),
        (("Yes", "yes"), "YES", None),
        (("0", "1"), True, 1),
        (("0.0", "1.0"), np.int64(1), 1),
        (("false", "true"), 0, 0),
        (("01", "1"), 1, 1),
        (("9007199254740992", "9007199254740993"), "9007199254740993.0", 1),
        (("2024-01-01", "2024-02-01"), datetime.date(2024, 2, 1), 1),
        (("a", "b"), float("nan"), None),
    ],
)
def test_label_matches_by_text_then_number_then_case(classes, label, expected):
    assert match_class_index(classes, label) == expected
