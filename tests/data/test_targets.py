from math import nan

import numpy as np
import pyarrow as pa
import pytest

from sslkit import InputError
from sslkit.data.labels.targets import read_targets
from sslkit.data.opening import open_source
from sslkit.data.sources import Source

PIXELS = np.zeros((4, 4), np.uint8)


def read_test_targets(task=None, **columns):
    source = open_source([PIXELS] * len(next(iter(columns.values()))))
    source.table = pa.table(columns)
    source.read_annotations = lambda targets: Source.read_annotations(source, targets)
    return read_targets([source], list(columns), task)[0]


@pytest.mark.parametrize(
    ("task", "columns", "expected", "names", "values"),
    [
        (None, {"a": ["1.0", "2", "NA"]}, "classification", ["1", "2"], [0, 1, -1]),
        (None, {"a": ["1.5", "2", "", "1e-05"]}, "regression", ["a"], [[1.5], [2], [nan], [1e-5]]),
        ("classification", {"a": [0.5, 1.0]}, "classification", ["0.5", "1"], [0, 1]),
        (None, {"a": ["Yes", "no"], "b": [None, True]}, "multi-label", ["a", "b"], [[1, nan], [0, 1]]),
        (None, {"a": [[0, 1], [1, None], None]}, "multi-label", ["a 0", "a 1"], [[0, 1], [1, nan], [nan, nan]]),
        (None, {"a": [["x, y", "it's"], []]}, "multi-label", ["it's", "x, y"], [[1, 1], [0, 0]]),
        (None, {"a": [[3, 12], [3]]}, "multi-label", ["12", "3"], [[1, 1], [0, 1]]),
        (
            "multi-label",
            {"a": ["big cat|dog", "dog", ""]},
            "multi-label",
            ["big cat", "dog"],
            [[1, 1], [0, 1], [nan, nan]],
        ),
        ("multi-label", {"a": ["16 0", "0"]}, "multi-label", ["0", "16"], [[1, 1], [1, 0]]),
    ],
)
def test_the_task_follows_from_the_values(task, columns, expected, names, values):
    targets = read_test_targets(task, **columns)
    assert (targets.task, targets.names) == (expected, names)
    np.testing.assert_array_equal(targets.values, values)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"age": list(range(18, 70))}, "52 different whole numbers. Add --task"),
        ({"a": ["cat", "dog", "cat|dog"]}, "Add --task multi-label"),
        ({"a": [0, 1], "b": [-1, 1]}, "whole numbers such as -1"),
        ({"a": ["0.5", "~0.1"]}, "holds '~0.1'"),
        ({"a": ["1,234", "2"]}, "holds '1,234'"),
        ({"a": ["12%", "3%"]}, "such as '12%'"),
        ({"a": ["1,250.5", "2"]}, "such as '1,250.5'"),
        ({"a": [0.5, 0.5]}, "no two different values"),
        ({"a": ["", "NA"]}, "has a label"),
    ],
)
def test_ambiguous_values_are_refused(columns, message):
    with pytest.raises(InputError, match=message):
        read_test_targets(**columns)


def test_numbers_and_vectors_from_a_dataset_and_an_archive(tmp_path):
    np.savez(tmp_path / "a.npz", images=np.zeros((2, 8, 8), np.uint8), labels=np.eye(2))
    for data, task in [
        ([(PIXELS, 0.5), (PIXELS, 2.0)], "regression"),
        ([(PIXELS, label) for label in np.eye(2)], "multi-label"),
        (tmp_path / "a.npz", "multi-label"),
    ]:
        assert read_targets([open_source(data)], (), None)[0].task == task
