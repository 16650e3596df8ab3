import pytest

import sslkit
from sslkit.cluster import slurm
from sslkit.cluster.resources import Resources, parse_minutes

SINFO = """\
cpu* 128 (null)
small 4 (null)
gpu 64+ gpu:a100:4(S:0-1),shard:a100:16
gpu 40 gpu:v100:2,gpu:t4:2
mig 96 gpu:1g.10gb:2(S:0)
"""


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("04:00:00", 240), ("90", 90), ("30:01", 31), ("2-12", 3600), ("1-00:30", 1470), ("1h30m", 90), (" 10s", 1)],
)
def test_times_read_as_sbatch_reads_them(text, minutes):
    assert parse_minutes(text) == minutes


@pytest.mark.parametrize("text", ["0", "soon", "", "-5", "UNLIMITED"])
def test_other_times_are_refused(text):
    with pytest.raises(sslkit.InputError, match="--time"):
        parse_minutes(text)


@pytest.mark.parametrize(
    ("partition", "gpus", "expected"),
    [
        (None, None, (0, 12)),
        ("small", None, (0, 4)),
        ("gpu", None, (1, 10)),
        ("gpu,mig", 4, (4, 10)),
        ("mig", None, (1, 12)),
        ("unlisted", 8, (8, 12)),
    ],
)
def test_gpus_and_cpus_follow_the_partition(partition, gpus, expected, monkeypatch):
    monkeypatch.setattr(slurm, "_query_slurm", lambda *command: SINFO)
    resources = Resources.fit_to_nodes(60, 1, gpus, None, slurm.list_node_types(partition))
    assert (resources.gpus_per_node, resources.cpus_per_task) == expected
