import json
import pickle
import tarfile
from io import BytesIO

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

import sslkit
from sslkit.data.images.decode_options import DecodeOptions
from sslkit.data.opening import open_source
from support import assert_identical, build_tiny_settings, read_directory_contents, read_saved_tensors


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, BytesIO(content))


@pytest.fixture(scope="module")
def kinds(images, tmp_path_factory):
    """The same images and labels, in every kind of collection."""
    root = tmp_path_factory.mktemp("kinds")
    files = sorted(images.rglob("*.png"))
    labels = [file.parent.name for file in files]
    pixels = np.stack([Image.open(file) for file in files])
    for directory in ("wds", "hf"):
        (root / directory).mkdir()
    notes = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["across", "down"]}}}})}
    for shard, rows in enumerate(np.split(np.arange(24), 6)):
        members = {f"{row:03d}.png": files[row].read_bytes() for row in rows}
        members |= {f"{row:03d}.json": json.dumps({"label": labels[row], "box": [1]}).encode() for row in rows}
        write_tar(root / f"wds/train-{shard:02d}.tar", members | {"._000.png": b"litter"})
        cells = [{"bytes": files[row].read_bytes(), "path": None} for row in rows]
        table = pa.table({"img": cells, "label": rows // 12}, metadata=notes)
        parquet.write_table(table, root / f"hf/train-{shard}.parquet", row_group_size=3)
    write_tar(root / "all.tar.gz", {f"./all/{file.relative_to(images)}": file.read_bytes() for file in files})
    np.save(root / "first.npy", pixels.transpose(0, 3, 1, 2))
    np.savez_compressed(root / "splits.npz", x_train=pixels, y_train=labels, x_test=pixels[::-1], y_test=labels[::-1])
    (root / "t.tsv").write_text("path\tlabel\n" + "".join(f"{file}\t{file.parent.name}\n" for file in files))
    sslkit.pack(images, root / "pack")
    sslkit.pack(root / "hf", root / "encoded", keep_encoded=True)
    return root


KINDS = ["wds", "wds/train-{00..05}.tar", "all.tar.gz", "hf", "hf/train-*.parquet", "splits.npz:x_train", "first.npy"]
KINDS += ["t.tsv", "pack", "encoded"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_holds_the_directories_images_and_labels(kind, kinds, images):
    source = open_source(kinds / kind)
    directory = open_source(images)
    assert (
        read_directory_contents(source)
        == read_directory_contents(pickle.loads(pickle.dumps(source)))
        == read_directory_contents(directory)
    )
    assert kind == "first.npy" or source.read_labels() == directory.read_labels()
    assert len({source.get_name(index) for index in range(24)}) == 24
    assert source.fingerprint == open_source(kinds / kind).fingerprint


@pytest.mark.parametrize("kind", ["wds", "hf", "splits.npz:x_train", "t.tsv", "pack"])
def test_every_kind_resumes_to_the_directories_weights(kind, kinds, images, tmp_path, monkeypatch):
    settings = build_tiny_settings("simclr", "resnet", resident=False, runtime__workers=2)
    monkeypatch.setenv("SSLKIT_STOP_AT", "1")
    with pytest.raises(sslkit.Stopped):
        sslkit.pretrain("simclr", kinds / kind, tmp_path / "run", set=settings)
    monkeypatch.delenv("SSLKIT_STOP_AT")
    resumed = sslkit.pretrain("simclr", kinds / kind, tmp_path / "run", set=settings)
    uninterrupted = sslkit.pretrain("simclr", images, tmp_path / "directory", set=settings | {"runtime.workers": 0})
    assert_identical(read_saved_tensors(resumed), read_saved_tensors(uninterrupted))


def test_arrays_of_one_shape_are_told_apart_and_never_sent_whole(kinds):
    train, test = (open_source(kinds / f"splits.npz:x_{split}") for split in ("train", "test"))
    assert train.fingerprint != test.fingerprint and test.read_labels() == train.read_labels()[::-1]
    assert len(pickle.dumps(train)) < 24 * 20 * 24


def test_samples_with_masks_need_a_choice(images, tmp_path):
    files = sorted(images.rglob("*.png"))
    members = {
        f"{i}.{kind}": files[i + index].read_bytes() for i in range(6) for kind, index in [("png", 0), ("m.png", 9)]
    }
    write_tar(tmp_path / "a.tar", members | {f"{i}.cls": b"%d\n" % i for i in range(6)})
    with pytest.raises(sslkit.InputError, match="several images") as refusal:
        open_source(tmp_path / "a.tar")
    pattern = str(refusal.value).split("channel_pattern=")[1].split("'")[0]
    source = open_source(tmp_path / "a.tar", DecodeOptions(channel_pattern=pattern, channels="png"))
    assert (read_directory_contents(source), source.read_labels()) == (
        read_directory_contents(open_source(images))[:6],
        list("012345"),
    )


def test_bad_collections_name_their_fault(kinds, tmp_path):
    shard = (kinds / "wds/train-00.tar").read_bytes()
    files = {"cut.tar": shard[:3000], "even.tar": shard[:2048], "cut.tgz": (kinds / "all.tar.gz").read_bytes()[:999]}
    files |= {"a.parquet": b"PAR1", "a.npz": b"PK", "a.npy": (kinds / "first.npy").read_bytes()[:999], "a.xlsx": b""}
    files |= {"mixed/train-0.tar": shard, "mixed/test-0.tar": shard, "b.npy": pickle.dumps([1])}
    files |= {"described/0.tar": shard, "described/logo.png": b"tiny"}
    for directory in ("mixed", "described"):
        (tmp_path / directory).mkdir()
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    np.save(tmp_path / "one.npy", np.zeros((20, 20, 3)))
    messages = dict.fromkeys(["cut.tar", "even.tar", "cut.tgz", "a.parquet", "a.npz", "a.npy", "b.npy"], "damaged")
    messages |= {"a.xlsx": "CSV", "mixed": "several splits", "one.npy": "has shape", "no*.tar": "does not exist"}
    messages |= {kinds / "splits.npz": "splits.npz:x_train", kinds / "wds/train-{00..06}.tar": "06.tar does not exist"}
    for name, message in (messages | {"described": r"described/\*\.tar"}).items():
        with pytest.raises(sslkit.InputError, match=message):
            open_source(tmp_path / name)
