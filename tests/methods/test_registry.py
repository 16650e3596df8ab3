import pytest

from sslkit import InputError
from sslkit.methods.registry import find_method
from sslkit.methods.simclr import SimCLR


def test_an_entry_point_adds_a_name(tmp_path, monkeypatch):
    record = tmp_path / "plugin-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[sslkit.methods]\nmine = sslkit.methods.simclr:SimCLR\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert find_method("mine") is SimCLR


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("simcrl", "Did you mean 'simclr'"),
        ("no_such_package:Method", "Cannot import"),
        ("pathlib:Path", "not a subclass"),
        ("sslkit.methods:Method", "does not define views, couples_samples, encode, loss"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(InputError, match=message):
        find_method(name)
