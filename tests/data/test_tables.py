import shutil
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
import tifffile
from pyarrow import parquet

from sslkit import InputError
from sslkit.data.images.decode_options import DecodeError, DecodeOptions
from sslkit.data.opening import open_source
from support import read_directory_contents

CLEAN = "path,label,dose\nimg/a.png,cat,0.5\nimg/é.png,dog,12.25\nimg/c d.png,cat,3\n"


@pytest.fixture
def open_table(images, tmp_path):
    (tmp_path / "img").mkdir()
    for index, name in enumerate(["a", "é", "c d"]):
        shutil.copy(images / f"down/00{index}.png", tmp_path / f"img/{name}.png")

    def open_table(content, **decode_options):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return open_source(tmp_path / "t.csv", DecodeOptions(**decode_options))

    return open_table


def read_everything(source):
    return (
        read_directory_contents(source),
        source.read_labels(),
        source.table[source.columns[-1]].to_pylist(),
        source.fingerprint,
    )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", ";").replace("0.5", "0,5").replace("12.25", "12,25"),
        CLEAN.replace("dose", "dose\n/dev/zero"),
        CLEAN.replace("path,label", " File Name ,LABEL"),
        CLEAN.replace("path,", "scan,"),
        CLEAN.replace("\n", "\n,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        "Screen 4, January 2026\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("img/", ".\\img\\"),
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.replace("dog", '"dog "'),
        CLEAN.replace("dose", "dose\n,,mg") + "Total,3,15.75\n",
    ],
    ids=range(17),
)
def test_a_table_as_people_save_it(content, open_table):
    assert read_everything(open_table(CLEAN))[1:3] == (["cat", "dog", "cat"], ["0.5", "12.25", "3"])
    assert read_everything(open_table(content)) == read_everything(open_table(CLEAN))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        (CLEAN.partition("\n")[2], "no header"),
        ("path,label\n", "no rows"),
        (CLEAN.encode("cp1252"), "Save it as CSV UTF-8"),
        (CLEAN.encode("utf-16"), "Save it as CSV UTF-8"),
        (CLEAN.replace("12.25", "12,25"), "line 3.* 4 cells"),
        (CLEAN.replace("dog", '"dog'), "line 4"),
        (CLEAN.replace("dose", "Label"), "two columns named"),
        (CLEAN.replace("img/", "C:\\Users\\me\\img\\"), "C:/Users/me/img/a.png.*relative"),
        (CLEAN.replace("cat", "img/a.png"), r"data.channels=\[path, label\]"),
        (CLEAN.replace("dog", "Cat"), "both 'Cat' and 'cat'"),
        (CLEAN.replace("label", "kind"), "kind, dose with --target"),
        (CLEAN.replace("label,dose", "kind,label"), "such as 0.5"),
    ],
    ids=range(13),
)
def test_a_bad_table_names_its_fault(content, message, open_table):
    with pytest.raises(InputError, match=message):
        open_table(content).read_labels()


def test_missing_values_lists_and_text_that_looks_like_numbers(open_table):
    source = open_table('path,label,well,cells\nimg/a.png,1.0,007,"1,234"\nimg/gone.png,NA,1e5,2\nimg/é.png,1,3,3\n')
    assert source.read_labels() == ["1", "", "1"]
    assert source.table.drop_columns("label").to_pydict() == {"well": ["007", "1e5", "3"], "cells": ["1,234", "2", "3"]}
    with pytest.raises(DecodeError, match="no such file"):
        source.read(1)
    assert open_table('path,tags\nimg/a.png,"1,2"').table["tags"].to_pylist() == ["1,2"]
    assert open_table("path;cells\nimg/a.png;1,234").table["cells"].to_pylist() == ["1,234"]
    assert (
        read_directory_contents(open_table("img/a.png\nimg/é.png\n")) == read_directory_contents(open_table(CLEAN))[:2]
    )


def test_parquet_paths_and_other_targets(open_table, tmp_path):
    table = pa.table({"file": ["img/a.png", "img/é.png"], "Grade": [3, None], "group": ["p1", "p2"]})
    parquet.write_table(table, tmp_path / "t.parquet")
    source = open_source(tmp_path / "t.parquet")
    assert (read_directory_contents(source), source.read_labels("grade"), source.read_groups()) == (
        read_directory_contents(open_table(CLEAN))[:2],
        ["3", ""],
        ["p1", "p2"],
    )


@pytest.fixture
def plate(tmp_path):
    """Pixel values that encode the well, the channel and the plane."""
    for well in (1, 2):
        for channel in (1, 2, 10):
            for plane in (0, 1):
                path = tmp_path / f"plate/class{well}/A{well}_z{plane}_w{channel}_{well * channel:04X}.tif"
                path.parent.mkdir(parents=True, exist_ok=True)
                tifffile.imwrite(path, np.full((4, 4), 1000 * well + 10 * channel + plane, np.uint16))
    return tmp_path / "plate"


def levels(source):
    return [source.read(index)[0, 0].tolist() for index in range(len(source))]


def test_files_join_into_channels_by_a_pattern(plate):
    planes = open_source(plate, DecodeOptions(channel_pattern=r"_w(\d+).*"))
    assert levels(planes)[:2] == [[1010, 1020, 1100], [1011, 1021, 1101]] and planes.channels == ("1", "2", "10")
    stacks = {"channel_pattern": r"_z\d_w(\d+).*", "channels": [10, 1]}
    projected = open_source(plate, DecodeOptions(**stacks, projection="max"))
    assert (levels(projected), projected.read_labels()) == ([[1101, 1011], [2101, 2011]], ["class1", "class2"])
    for decode_options, message in [
        (stacks, "data.projection"),
        (stacks | {"channels": [3]}, "no channel '3'"),
        ({"channel_pattern": r"ch(\d)"}, "matches no name"),
    ]:
        with pytest.raises(InputError, match=message):
            open_source(plate, DecodeOptions(**decode_options))
    next(plate.rglob("A1_z0_w2*")).unlink()
    with pytest.raises(DecodeError, match="no file for channel 2"):
        open_source(plate, planes.decode_options).read(0)


def test_files_join_into_channels_by_columns(plate):
    (plate / "t.csv").write_text("GFP,well,DAPI\nclass1/A1_z0_w2_0002.tif,A1,class1/A1_z0_w1_0001.tif\n")
    source = open_source(plate / "t.csv", DecodeOptions(channels="dapi, gfp"))
    assert (levels(source), source.table.to_pydict()) == ([[1010, 1020]], {"well": ["A1"]})
