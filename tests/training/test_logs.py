import json

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from fault_injection import RECIPE
from processes import find_free_port, run_pretraining, run_to_completion
from support import build_tiny_settings, read_metrics


def read_wandb_losses(path):
    """The history in a small .wandb file: a 7-byte header, then records with a checksum, a length and a type."""
    data = path.read_bytes()
    losses = {}
    start = 7
    message = b""
    while start + 7 <= len(data):
        free_bytes = -start % 32768
        if free_bytes and free_bytes < 7:  # padding at the end of a block
            start += free_bytes
            continue
        length = int.from_bytes(data[start + 4 : start + 6], "little")
        kind = data[start + 6]
        message = message + data[start + 7 : start + 7 + length]
        start = start + 7 + length
        if kind in (1, 4):  # whole, or the last part
            row = {item.key or item.nested_key[0]: item.value_json for item in Record.FromString(message).history.item}
            losses |= {json.loads(row["_step"]): json.loads(row["loss"])} if row else {}
            message = b""
    return losses


@pytest.mark.slow
@pytest.mark.extended
def test_without_a_network_wandb_keeps_one_whole_history_across_restarts(images, tmp_path):
    settings = build_tiny_settings("simclr", steps=8, runtime__log_every=1, runtime__checkpoint_every=1e-6)
    line = [*run_pretraining(RECIPE, images, tmp_path / "run", settings), "--wandb", "project"]
    environment = {f"WANDB_{name}_DIR": tmp_path for name in ("CONFIG", "CACHE", "DATA")} | {
        "WANDB_BASE_URL": f"http://127.0.0.1:{find_free_port()}",  # where nothing listens
        "WANDB_API_KEY": "0" * 40,
        "WANDB_INIT_TIMEOUT": 1,
        "WANDB_ERROR_REPORTING": "false",
    }
    statuses, output = run_to_completion(2, line, INJECTED_FAULT="terminate-all 3 0", **environment)
    assert statuses == [75, 75] and "wandb logs offline" in output
    environment["WANDB_MODE"] = "offline"
    assert run_to_completion(1, line, INJECTED_FAULT="kill 6 0", **environment)[0] == [-9]
    earlier = max((tmp_path / "run").glob("wandb/offline-run-*"))
    earlier.rename(f"{earlier}-1")  # as wandb names the second start within one second
    assert run_to_completion(1, line, **environment)[0] == [0]

    (log,) = (tmp_path / "run").glob("wandb/offline-run-*/*.wandb")
    assert read_wandb_losses(log) == {row["step"]: row["loss"] for row in read_metrics(tmp_path / "run")}
    assert list(read_wandb_losses(log)) == list(range(9))
