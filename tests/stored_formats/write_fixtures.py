"""Writes the files that test_version_1.py opens, into the working directory.

It ran with the ssl/ and tests/ of commit d3a74d3 on PYTHONPATH. The files in version_1/ must never be regenerated.
"""

import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np

import sslkit
from sslkit.training.loop import Loop
from support import tiny, tiny_graphs, write_bands, write_molecules, write_stripes

TINY_VIT = {"backbone__args__depth": 1, "backbone__args__embed_dim": 8}


def stop_at_step_two(start_run):
    train_step = Loop.train_step

    def signal_and_step(self, samples):
        if self.step == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        return train_step(self, samples)

    Loop.train_step = signal_and_step
    with suppress(sslkit.Stopped):
        start_run()
    Loop.train_step = train_step


def main():
    write_stripes(Path("images"), per_class=8, size=(16, 18))
    write_stripes(Path("test-images"), per_class=3, size=(16, 18), seed=1)
    write_bands(Path("bands"), channels=4, per_class=4, size=(16, 16))
    write_molecules(Path("molecules.csv"))
    sslkit.pack("images", "pack")
    features = {}

    sslkit.pretrain("dino", "images", "finished", set=tiny("dino", **TINY_VIT))
    sslkit.pretrain("mae", "bands", "finished-bands", set=tiny("mae", **TINY_VIT))
    sslkit.probe("finished", "images", "test-images", json="probe.json", curve=False)
    for export_format in ("timm", "transformers", "onnx"):
        sslkit.export("finished", f"export-{export_format}", format=export_format)
    sslkit.export("finished-bands", "export-bands")
    for name in ("finished", "export-timm", "export-transformers"):
        features[name] = sslkit.embed(name, "images").features
    for name in ("finished-bands", "export-bands"):
        features[name] = sslkit.embed(name, "bands").features
    for backbone in ("gin", "gcn", "diffusion", "shortest-path", "chromatic"):
        sslkit.pretrain("attribute-masking", "molecules.csv", "scratch", set=tiny_graphs("attribute-masking", backbone))
        sslkit.export("scratch", f"export-{backbone}")
        features[f"export-{backbone}"] = sslkit.embed(f"export-{backbone}", "molecules.csv").features
        shutil.rmtree("scratch")

    short = {"steps": 4, "batch_size": 8, "precision": "fp32", "runtime.report": False}
    sslkit.finetune("finished", "images", "test-images", out="finetuned", set=short)
    features["finetuned"] = np.array(sslkit.predict("finetuned", "test-images")["predicted down"])

    lars = tiny("simclr", "resnet", optimizer__name="lars", backbone__args__channels=[4, 4, 4, 4])
    muon = tiny("swav", optimizer__name="muon", **TINY_VIT)
    best = tiny("dino", init="finished", **TINY_VIT)
    runs = {
        "stopped-lars": lambda out: sslkit.pretrain("simclr", "images", out, set=lars),
        "stopped-pack": lambda out: sslkit.pretrain("swav", "pack", out, set=muon),
        "stopped-best": lambda out: sslkit.pretrain("dino", "images", out, val="test-images", set=best),
        "stopped-molecules": lambda out: sslkit.pretrain("simclr", "molecules.csv", out, set=tiny_graphs("simclr")),
        "stopped-finetune": lambda out: sslkit.finetune("finished", "images", "test-images", out=out, set=short),
        "stopped-molecule-finetune": lambda out: sslkit.finetune(
            "export-gin", "molecules.csv", out=out, target="size", set=short
        ),
    }
    for name, start_run in runs.items():
        data = "molecules.csv" if "molecule" in name else "images"
        stop_at_step_two(lambda: start_run(name))  # noqa: B023
        features[name] = sslkit.embed(f"{name}@last", data).features
        start_run("scratch")
        features[f"{name}-resumed"] = sslkit.embed("scratch@last", data).features
        shutil.rmtree("scratch")
    np.savez_compressed("expected.npz", **features)


if __name__ == "__main__":
    main()
