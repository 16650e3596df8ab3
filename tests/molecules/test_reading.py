import gzip
import subprocess
import sys

import numpy as np
import pytest
from rdkit import Chem

import sslkit
from sslkit import InputError
from sslkit.data.molecules import featurising
from sslkit.data.opening import contains_molecules, open_molecules
from support import build_molecule_rows, write_stripes

SMILES = ["CCO", "[Na+].CC(=O)[O-]", "[He]", "C[C@H](N)/C=C/c1ccccc1"]
NAMES = ["ethanol", "sodium acetate", "helium", "an amine"]
PAIRS = list(zip(SMILES, NAMES, strict=True))


def format_sdf():
    molecules = [Chem.MolFromSmiles(smiles) for smiles in SMILES]
    return "".join(
        name + Chem.MolToMolBlock(molecule) + "$$$$\n" for name, molecule in zip(NAMES, molecules, strict=True)
    )


FILES = {
    "plain.smi": "".join(f"{smiles} {name}\n" for smiles, name in PAIRS),
    "zipped.SMI.gz": "".join(f"{smiles}\t{name}\n" for smiles, name in PAIRS),
    "titled.smi": "\ufeff# mine\r\nSMILES Name\r\n" + "".join(f"{smiles} {name}\r\n\r\n" for smiles, name in PAIRS),
    "table.csv": "name,smiles\n" + "".join(f"{name},{smiles}\n" for smiles, name in PAIRS),
    "excel.csv": "\ufeffMy assay;\r\nname; Canonical SMILES\r\n"
    + "".join(f'{b};"{a}" \r\n' for a, b in PAIRS).replace('" ', '"'),
    "zipped.tsv.gz": "mol\tname\n" + "".join(f"{smiles}\t{name}\n" for smiles, name in PAIRS),
    "records.sdf": format_sdf(),
    "unended.sdf.gz": format_sdf().removesuffix("$$$$\n").replace("\n", "\r\n"),
}


def write_file(directory, name, text):
    path = directory / name
    path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return path


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_features_of_a_list(name, tmp_path, molecule_run):
    found = sslkit.embed(molecule_run, write_file(tmp_path, name, FILES[name]))
    np.testing.assert_allclose(found.features, sslkit.embed(molecule_run, SMILES).features, atol=1e-5)
    assert {key.lower(): cells for key, cells in found.columns.items()}["name"] == NAMES


def test_unparsable_rows_are_listed_by_line_and_the_rest_keep_their_identity(tmp_path, molecule_run, capfd):
    path = write_file(tmp_path, "a.csv", "smiles,id\nCCO,007\nC1CC,b\n\nC(C)(C)(C)(C)C,c\n,d\nN,=1+1\n")
    for _ in ("featurised", "cached"):
        found = sslkit.embed(molecule_run, path, tmp_path / "out.csv")
        assert (found.paths, found.columns) == (["CCO", "N"], {"line": [2, 7], "id": ["007", "=1+1"]})
        warnings = capfd.readouterr().err
        assert all(
            message in warnings
            for message in ("line 3: 'C1CC' is not", "line 5: Explicit valence", "line 6: it has no")
        )
    assert (tmp_path / "out.csv").read_text().splitlines()[2].startswith('"N",7,"\'=1+1"')


def test_a_file_is_featurised_once_and_again_when_it_changes(tmp_path, monkeypatch):
    path = write_file(tmp_path, "a.smi", "CCO\nCN\n")
    calls = []
    build_graph = featurising.build_graph
    monkeypatch.setattr(featurising, "build_graph", lambda molecule: calls.append(0) or build_graph(molecule))
    assert open_molecules(path).fingerprint == open_molecules(path).fingerprint
    assert len(calls) == 2
    path.write_text("CCO\nCCN\n")
    assert open_molecules(path).count_atoms().tolist() == [3, 3]


def test_workers_keep_the_order_of_the_rows(monkeypatch):
    monkeypatch.setattr(featurising, "_MOLECULES_PER_JOB", 7)
    smiles, _, sizes = zip(*build_molecule_rows(), strict=True)
    assert open_molecules(smiles).count_atoms().tolist() == list(sizes)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.smi", "", "no rows"),
        ("a.smi", "one\ntwo\nthree\nfour\nCC\n", r"Too many molecules .* line 1"),
        ("a.smi", "smiles,label\nCC,1\n", "Rename it to end in .csv"),
        ("a.csv", "CC,1\nCO,0\n", "no header"),
        ("a.csv", "mol,smi\nCC,CO\n", "several columns of SMILES"),
        ("a.smi", "C" * 2000, "limit of 1,000 atoms"),
        ("a.sdf", "x" * 2_000_000, "limit of 1,000,000 characters"),
        ("a.pdb", "ATOM", "not a .smi"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_are_refused_by_their_cause(name, text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        open_molecules(write_file(tmp_path, name, text))


def test_a_truncated_download_is_refused(tmp_path):
    path = tmp_path / "a.smi.gz"
    path.write_bytes(gzip.compress(b"CCO\n" * 500)[:-12])
    with pytest.raises(InputError, match="not a whole gzip file"):
        open_molecules(path)


def test_a_table_of_images_may_name_their_compounds(tmp_path):
    assert not contains_molecules(write_file(tmp_path, "wells.csv", "path,smiles\na.tif,CCO\n"))


@pytest.mark.slow
def test_image_users_import_no_chemistry(tmp_path):
    code = (
        "import sys, sslkit; run = sslkit.pretrain('simclr', 'images', 'run', steps=1, val='images');"
        "assert 'rdkit' not in sys.modules"
    )
    write_stripes(tmp_path / "images", per_class=4)
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
