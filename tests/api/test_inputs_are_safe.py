"""Outputs never destroy inputs, and one dataset is never taken for another."""

import os
import shutil

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import sslkit
from sslkit.data.opening import open_molecules
from sslkit.export import feature_files
from support import build_tiny_settings, snapshot_directory, write_bands


def test_no_writer_replaces_or_joins_an_input(run, images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    own_run = shutil.copytree(run, tmp_path / "run")
    np.savez(tmp_path / "set.npz", x=np.zeros((4, 16, 16, 3), np.uint8))
    (tmp_path / "table.csv").write_text("path\ndata/down/000.png\ndata/down/001.png\n")
    (tmp_path / "suite.md").write_text("datasets: {a: {train: data}}")
    pack = sslkit.pack(data, tmp_path / "pack")
    (tmp_path / "shards").mkdir()
    shard = tmp_path / "shards/samples.parquet"
    parquet.write_table(pa.table({"image": [(data / "down/000.png").read_bytes()] * 4}), shard)
    before = snapshot_directory(tmp_path)
    commands = [
        lambda: sslkit.embed(run, f"{tmp_path}/set.npz:x", tmp_path / "set.npz"),
        lambda: sslkit.embed(run, tmp_path / "shards", shard),
        lambda: sslkit.embed(run, tmp_path / "shards/*.parquet", shard),
        lambda: sslkit.embed(run, pack, pack / "samples.parquet"),
        lambda: sslkit.pack(shard, tmp_path / "shards"),
        lambda: sslkit.preview("simclr", tmp_path / "table.csv", data / "down/000.png"),
        lambda: sslkit.preview("simclr", data, data / "new.png"),
        lambda: sslkit.probe(run, data, json=data / "down/000.png"),
        lambda: sslkit.probe(f"{own_run}@last", data, json=own_run / "config.yaml"),
        lambda: sslkit.compare(run, tmp_path / "suite.md", out=tmp_path / "suite.md"),
        lambda: sslkit.pretrain("distill", data, data / "student", set=build_tiny_settings("distill")),
    ]
    for command in commands:
        with pytest.raises(sslkit.InputError, match=r"is the data itself|would become one of the images"):
            command()
    assert snapshot_directory(tmp_path) == before


def write_other_plate(plate, directory):
    for path in shutil.copytree(plate, directory).rglob("*.tif"):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    return directory


def test_a_run_and_a_pack_take_a_copy_but_not_another_plate(tmp_path, stop_after):
    plate = write_bands(tmp_path / "plate")
    copy = shutil.copytree(plate, tmp_path / "copy")
    other = write_other_plate(plate, tmp_path / "other")
    pack = sslkit.pack(plate, tmp_path / "pack")
    sslkit.pack(copy, pack)
    with pytest.raises(sslkit.InputError, match="other pixels"):
        sslkit.pack(other, pack)
    stop_after.add(2)
    with pytest.raises(sslkit.Stopped):
        sslkit.pretrain("mae", plate, tmp_path / "run", set=build_tiny_settings("mae"))
    for data in (other, sslkit.pack(other, tmp_path / "other pack")):
        with pytest.raises(sslkit.InputError, match="other content"):
            sslkit.pretrain("mae", data, tmp_path / "run")
    for data in (copy, pack):
        sslkit.pretrain("mae", data, tmp_path / "run")


def test_a_pack_refuses_changed_labels(images, tmp_path):
    table = tmp_path / "table.csv"
    table.write_text(f"path,label\n{images}/down/000.png,a\n")
    sslkit.pack(table, tmp_path / "pack")
    table.write_text(f"path,label\n{images}/down/000.png,b\n")
    with pytest.raises(sslkit.InputError, match="other labels"):
        sslkit.pack(table, tmp_path / "pack")


def test_the_cache_sees_an_edit_that_keeps_the_size_and_time(tmp_path):
    path = tmp_path / "a.smi"
    for smiles in ("CCO", "CCN"):
        path.write_text(smiles)
        os.utime(path, (0, 0))
        assert open_molecules(path).get_name(0) == smiles


def test_a_long_cell_does_not_inflate_an_npz(run, images, tmp_path, monkeypatch):
    notes = ["x" * 20_000] + ["ok"] * 199
    table = tmp_path / "notes.csv"
    table.write_text("path,note\n" + "".join(f"{images}/down/000.png,{note}\n" for note in notes))
    out = tmp_path / "features.npz"
    sslkit.embed(run, table, out)
    assert np.load(out)["note"].tolist() == notes
    assert out.stat().st_size < 100_000
    monkeypatch.setattr(feature_files, "MAX_PADDED_BYTES", 10**6)
    with pytest.raises(sslkit.InputError, match=r"20,000 characters.*\.parquet"):
        sslkit.embed(run, table, out)
