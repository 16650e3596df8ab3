import tarfile
from io import BytesIO

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sslkit
from sslkit.data.labels.columns import merge_groupings
from sslkit.data.labels.targets import read_targets
from sslkit.data.opening import open_source


@pytest.fixture
def open_table(images, tmp_path):
    def open_columns(name="a", delimiter=",", **columns):
        rows = [["path", *columns], *([images / "down/000.png", *row] for row in zip(*columns.values(), strict=True))]
        path = tmp_path / f"{name}.csv"
        path.write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows), "utf-8")
        return open_source(path)

    return open_columns


def test_target_columns_match_by_name(open_table):
    train = open_table(NR_a=[0, 1], NR_b=[1, 0])
    _, test = read_targets([train, open_table("b", nr_B=[1, 0], NR_a=[0, 1])], ["NR_*"], None)
    assert (test.names, test.values.tolist()) == (["NR_a", "NR_b"], [[0, 1], [1, 0]])
    with pytest.raises(sslkit.InputError, match="'nr_b' in only one"):
        read_targets([train, open_table("c", NR_a=[0, 1], NR_c=[1, 0])], ["NR_*"], None)


@pytest.mark.parametrize(
    ("cells", "names", "values"),
    [
        (["null", "het", "wt", "NA"], ["het", "null", "wt"], [1, 0, 2, -1]),
        (["-", "+", "++", ""], ["+", "++", "-"], [2, 0, 1, -1]),
        (["0", "1", "-", "NULL"], ["0", "1"], [0, 1, -1, -1]),
        (["a b", "a\xa0b", "a  b\u200b", "c"], ["a b", "c"], [0, 0, 0, 1]),
    ],
)
def test_class_names_and_missing_values(cells, names, values, open_table):
    (targets,) = read_targets([open_table(label=cells)], (), None)
    assert (targets.names, targets.values.tolist()) == (names, values)


@pytest.mark.parametrize(
    "columns",
    [
        {"target": list(range(20, 50))},
        {"label": list(range(20, 50))},
        {"y": list(range(30))},
        {"label": [10, 250, 3000, ">10000"]},
        {"label": [*range(100, 130), "n.d."]},
        {"active": [0, 1, 1], "logp": [0.5, 1.5, 2.5]},
    ],
)
def test_an_ambiguous_target_needs_a_task(columns, open_table):
    with pytest.raises(sslkit.InputError, match="--task"):
        read_targets([open_table(**columns)], list(columns), None)


@pytest.mark.parametrize("columns", [{"label": list(range(30))}, {"y": list(range(30)) * 10}, {"class": range(20, 50)}])
def test_numbered_classes_are_evident(columns, open_table):
    assert len(read_targets([open_table(**columns)], (), None)[0].names) == 30


def test_decimal_commas_beside_missing_values(open_table):
    (targets,) = read_targets([open_table(delimiter=";", label=["0,25", "NA", "-", "1,5"])], (), None)
    torch.testing.assert_close(
        targets.values[:, 0], torch.tensor([0.25, torch.nan, torch.nan, 1.5]).double(), equal_nan=True
    )


def test_tar_members_with_dots_keep_their_own_labels(images, tmp_path):
    image = (images / "down/000.png").read_bytes()
    members = {"p_0.5uM_1.png": image, "p_0.5uM_1.cls": b"a", "p_0.5uM_2.png": image, "p_0.5uM_2.cls": b"b"}
    members |= {"p_0.5uM_3.png": image, "q.left.png": image, "q.meta.json": b'{"cls": "c"}'}
    members |= {"r.v1.png": image, "r.v1.cls": b"d", "r.v2.png": image}
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, BytesIO(content))
    assert open_source(tmp_path / "a.tar").read_labels() == ["a", "b", "", "c", "d", ""]


@given(st.lists(st.tuples(*[st.sampled_from(["", *"abcdefgh"])] * 2), min_size=1, max_size=12))
def test_merged_groups_are_the_connected_components(rows):
    merged = merge_groupings([list(column) for column in zip(*rows, strict=True)])
    linked = torch.tensor([[any(a and a == b for a, b in zip(x, y, strict=True)) for y in rows] for x in rows])
    connected = linked.double().matrix_power(len(rows)) > 0
    assert [[bool(a) and a == b for b in merged] for a in merged] == connected.tolist()
