import csv

import pytest

import sslkit


def test_each_cell_is_probes_and_names_stay_text(run, images, test_images, tmp_path, capsys):
    suite = tmp_path / "suite.yaml"
    suite.write_text(
        f"probes: knn\ncurve: no\ndatasets:\n  '=a|<b>': {{train: {images}, test: {test_images}}}\n"
        f"  v1.0: {{train: {images}, probes: [ridge]}}\n"
    )
    first, second = encoders = [str(run), f"{run}@32"]
    found = sslkit.compare(encoders, suite, out=tmp_path / "t.csv")["data"]
    assert r"| =a\|\<b\>: knn accuracy, % |" in capsys.readouterr().out
    alone = [sslkit.probe(encoder, images, test_images, probes="knn", curve=False) for encoder in encoders]
    scores = found["=a|<b>"]["scores"]
    differences = found["=a|<b>"]["differences"]
    assert [score["knn"] for score in scores.values()] == [
        scores["knn"] for scores in [*alone, alone[0]["baselines"]["random_init"]]
    ]
    assert differences[first][f"{first}, untrained"] == alone[0]["over_untrained"]
    assert differences[second][first]["knn"]["difference"] == alone[1]["knn"]["top1"] - alone[0]["knn"]["top1"]
    rows = list(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert [(row["data"], row["probe"]) for row in rows] == [("'=a|<b>", "knn")] * 3 + [("v1.0", "ridge")] * 3
    assert float(rows[1]["value"]) == alone[1]["knn"]["top1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- a", "is not a suite"),
        ("datasets: {a: {test: b}}", "has no `train"),
        ("datasets: {a: {train: b, grup: c}}", "dataset 'a'.*Did you mean 'group'"),
        ("datasets: {a: {train: absent}}", "absent does not exist"),
    ],
)
def test_a_bad_suite_is_named(text, message, run, tmp_path):
    (tmp_path / "suite.yaml").write_text(text)
    with pytest.raises(sslkit.InputError, match=message):
        sslkit.compare(run, tmp_path / "suite.yaml")
