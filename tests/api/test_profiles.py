import numpy as np
import pytest

import sslkit


@pytest.fixture
def table(images, tmp_path):
    files = sorted(images.glob("*/*.png"))
    rows = [
        f"{file},p{index % 2},w{index // 8},{'DMSO' if index < 8 else 'drug'},{index}"
        for index, file in enumerate(files)
    ]
    (tmp_path / "wells.csv").write_text("\n".join(["path,plate,well,compound,field", *rows]))
    return tmp_path / "wells.csv"


def test_groups_are_means_of_rows_standardised_by_their_plates_controls(teacher, table):
    features = sslkit.embed(teacher, table).features.astype(np.float64).reshape(3, 4, 2, -1)  # well, field, plate
    expected = ((features - features[0].mean(0)) / features[0].std(0, ddof=1)).mean(1)
    pooled = sslkit.embed(teacher, table, group=["plate", "well"], batch="plate", control="compound=DMSO")
    np.testing.assert_allclose(pooled.features, expected.reshape(6, -1), rtol=1e-3, atol=1e-3)
    assert pooled.paths[:3] == ["p0/w0", "p1/w0", "p0/w1"]
    assert pooled.columns["compound"] == ["DMSO"] * 2 + ["drug"] * 4
    assert pooled.columns["sample_count"] == [4] * 6
    assert "field" not in pooled.columns


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": "plate"}, "needs --control"),
        ({"control": "DMSO"}, "COLUMN=VALUE"),
        ({"control": "compound=water"}, "No sample"),
        ({"control": "compound=DMSO", "batch": "well"}, "The batch 'w1'"),
        ({"group": "slide"}, "no column 'slide'"),
    ],
)
def test_a_request_that_cannot_be_pooled_is_refused(teacher, table, options, message):
    with pytest.raises(sslkit.InputError, match=message):
        sslkit.embed(teacher, table, **options)
