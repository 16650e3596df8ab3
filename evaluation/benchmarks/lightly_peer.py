"""Pretrains with lightly for a fixed time, on the backbone of an sslkit run. The benchmarks call it.

The settings are those of lightly's CIFAR-10 benchmark. That has no MAE, so MAE takes its paper's optimizer and
normalised targets, and a decoder in proportion to the encoder. Where sslkit trains on smaller views of smaller crops,
lightly gets the same ones.
"""

import argparse
import copy
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
import yaml
from lightly import loss as losses
from lightly import transforms
from lightly.data import LightlyDataset
from lightly.models import utils
from lightly.models.modules import MAEDecoderTIMM, MaskedVisionTransformerTIMM, heads
from safetensors.torch import save_model
from torch import nn

from sslkit.encoders.architectures import Architecture, create_model

BATCH_SIZE = 128
UNTIMED_STEPS = 3  # of the images/s figure


def build_sgd(task: nn.Module, factor: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(task.parameters(), lr=0.06 * factor, momentum=0.9, weight_decay=5e-4)


class SimCLR(nn.Module):
    warmup = 0.0
    optimizer = build_sgd

    def __init__(self, backbone: nn.Module, size: int, normalize: dict) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = heads.SimCLRProjectionHead(backbone.num_features, 512, 128)
        self.criterion = losses.NTXentLoss()
        self.transform = transforms.SimCLRTransform(size, cj_strength=0.5, gaussian_blur=0.0, normalize=normalize)

    def forward(self, views: list[torch.Tensor]) -> torch.Tensor:
        return self.criterion(*(self.head(self.backbone(view)) for view in views))


class SwAV(nn.Module):
    warmup = 0.0

    def __init__(self, backbone: nn.Module, size: int, normalize: dict) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = heads.SwaVProjectionHead(backbone.num_features, 512, 128)
        self.prototypes = heads.SwaVPrototypes(128, 512)
        self.criterion = losses.SwaVLoss()
        self.transform = transforms.SwaVTransform(
            [size], [2], [0.14], [1.0], cj_strength=0.5, gaussian_blur=0, normalize=normalize
        )

    def optimizer(self, factor: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-3 * factor, weight_decay=1e-6)

    def forward(self, views: list[torch.Tensor]) -> torch.Tensor:
        self.prototypes.normalize()
        scores = [self.prototypes(nn.functional.normalize(self.head(self.backbone(view)))).float() for view in views]
        return self.criterion(scores, [])


class DINO(nn.Module):
    warmup = 0.0
    optimizer = build_sgd

    def __init__(self, backbone: nn.Module, size: int, normalize: dict) -> None:
        super().__init__()
        self.student = nn.Sequential(backbone, self._head(backbone.num_features))
        self.teacher = nn.Sequential(copy.deepcopy(backbone), self._head(backbone.num_features)).requires_grad_(False)
        self.backbone = backbone
        self.criterion = losses.DINOLoss(output_dim=2048)
        self.transform = transforms.DINOTransform(size, n_local_views=0, gaussian_blur=(0, 0, 0), normalize=normalize)

    @staticmethod
    def _head(width: int) -> nn.Module:
        head = heads.DINOProjectionHead(width, 2048, 256, 2048, batch_norm=True)
        del head.layers[3:6]  # the second hidden layer
        return head

    def forward(self, views: list[torch.Tensor]) -> torch.Tensor:
        utils.update_momentum(self.student, self.teacher, 0.99)
        return self.criterion(*([model(view).float() for view in views] for model in (self.teacher, self.student)))


class MultiCropDINO(nn.Module):
    """The paper's heads and views, for comparing speed at 224 px."""

    warmup = 0.1

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.student = nn.Sequential(backbone, heads.DINOProjectionHead(backbone.num_features))
        self.teacher = nn.Sequential(copy.deepcopy(backbone), heads.DINOProjectionHead(backbone.num_features))
        self.teacher.requires_grad_(False)
        self.criterion = losses.DINOLoss()
        self.transform = transforms.DINOTransform(n_local_views=8)

    def optimizer(self, factor: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.student.parameters(), lr=5e-4 * factor)

    def forward(self, views: list[torch.Tensor]) -> torch.Tensor:
        utils.update_momentum(self.student, self.teacher, 0.996)
        large = torch.cat(views[:2])
        small = torch.cat(views[2:])
        student = torch.cat([self.student(large), self.student(small)])
        return self.criterion(self.teacher(large).float().chunk(2), student.float().chunk(len(views)))


class MAE(nn.Module):
    warmup = 0.05

    def __init__(self, backbone: nn.Module, size: int, normalize: dict) -> None:
        super().__init__()
        self.backbone = backbone
        self.encoder = MaskedVisionTransformerTIMM(backbone)
        self.side = backbone.patch_embed.patch_size[0]
        shape = {"decoder_embed_dim": 64, "decoder_depth": 1, "decoder_num_heads": 2}
        self.decoder = MAEDecoderTIMM(backbone.patch_embed.num_patches, self.side, 3, backbone.embed_dim, **shape)
        self.transform = transforms.MAETransform(size, normalize=normalize)

    def optimizer(self, factor: float) -> torch.optim.Optimizer:
        # The paper's 1.5e-4 is for thousands of epochs, so the three rates start at ten times that.
        return torch.optim.AdamW(self.parameters(), lr=1.5e-3 * factor, betas=(0.9, 0.95), weight_decay=0.05)

    def forward(self, views: list[torch.Tensor]) -> torch.Tensor:
        (images,) = views
        shape = (len(images), self.encoder.sequence_length)
        kept, masked = utils.random_token_mask(shape, mask_ratio=0.75, device=images.device)
        seen = self.decoder.embed(self.encoder.encode(images, idx_keep=kept))
        tokens = utils.set_at_index(utils.repeat_token(self.decoder.mask_token, shape), kept, seen.float())
        predicted = self.decoder.predict(utils.get_at_index(self.decoder.decode(tokens), masked))
        targets = utils.get_at_index(utils.patchify(images, self.side), masked - 1)
        return nn.functional.mse_loss(predicted.float(), utils.normalize_mean_var(targets))


class VICReg(SimCLR):
    def __init__(self, backbone: nn.Module, size: int, normalize: dict) -> None:
        super().__init__(backbone, size, normalize)
        self.head = heads.VICRegProjectionHead(backbone.num_features, 2048, 2048, num_layers=2)
        self.criterion = losses.VICRegLoss()


class BYOL(SimCLR):
    def __init__(self, backbone: nn.Module, size: int, normalize: dict) -> None:
        super().__init__(backbone, size, normalize)
        self.head = nn.Sequential(backbone, heads.BYOLProjectionHead(backbone.num_features, 1024, 256))
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)
        self.predictor = heads.BYOLPredictionHead(256, 1024, 256)
        self.criterion = losses.NegativeCosineSimilarity()

    def forward(self, views: list[torch.Tensor]) -> torch.Tensor:
        utils.update_momentum(self.head, self.teacher, 0.99)
        pairs = zip(views, reversed(views), strict=True)
        return sum(self.criterion(self.predictor(self.head(view)), self.teacher(other)) for view, other in pairs)


class MoCoV3(BYOL):
    def __init__(self, backbone: nn.Module, size: int, normalize: dict) -> None:
        super().__init__(backbone, size, normalize)
        self.criterion = losses.NTXentLoss(temperature=0.2)


class LeJEPA(SimCLR):
    def __init__(self, backbone: nn.Module, size: int, normalize: dict) -> None:
        super().__init__(backbone, size, normalize)
        self.head = heads.LeJEPAProjectionHead(backbone.num_features, 512, 64)
        self.criterion = losses.LeJEPALoss(sigreg_num_vectors=256)
        self.transform.transforms += self.transform.transforms[:1]  # its loss needs a local view

    def forward(self, views: list[torch.Tensor]) -> torch.Tensor:
        embeddings = torch.stack([self.head(self.backbone(view)) for view in views])
        return self.criterion(local_proj=embeddings[2:], global_proj=embeddings[:2])


TASKS = {"simclr": SimCLR, "swav": SwAV, "dino": DINO, "mae": MAE}
TASKS |= {"vicreg": VICReg, "byol": BYOL, "mocov3": MoCoV3, "lejepa": LeJEPA}


def cycle_batches(loader: torch.utils.data.DataLoader) -> Iterator[list[torch.Tensor]]:
    while True:
        for views, _, _ in loader:
            yield views


def train(
    task: nn.Module,
    dataset: LightlyDataset,
    workers: int,
    factor: float,
    deadline: float,
    bf16: bool,
    batch_size: int = BATCH_SIZE,
) -> float:
    """Follow a cosine schedule that ends at `deadline`. Returns images per second."""
    device = next(task.parameters()).device
    options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": device.type == "cuda"}
    batches = cycle_batches(torch.utils.data.DataLoader(dataset, batch_size, shuffle=True, drop_last=True, **options))
    optimizer = task.optimizer(factor)
    times = [time.time()]
    (group,) = optimizer.param_groups
    peak = group["lr"]
    while (done := (times[-1] - times[0]) / (deadline - times[0])) < 1:
        group["lr"] = peak * (done / task.warmup if done < task.warmup else (1 + math.cos(math.pi * done)) / 2)
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            loss = task([view.to(device, non_blocking=True) for view in next(batches)])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.time())
    timed = times[min(max(UNTIMED_STEPS, 2 * workers), len(times) - 2) :]  # past what the workers had in store
    return batch_size * (len(timed) - 1) / (timed[-1] - timed[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("like", type=Path, help="the sslkit run that gives the method, backbone, data and precision")
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, help="from this process's start; without it, find the best loading")
    parser.add_argument("--lr-factor", type=float, default=1)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    config = yaml.safe_load((arguments.like / "config.yaml").read_text())
    torch.manual_seed(arguments.seed)
    backbone = create_model(Architecture(**config["backbone"]), config["image_size"], 3)
    views = config["views"]["global"]
    size = round(config["image_size"] * views["size"])
    task = TASKS[config["method"]["name"]](backbone, size, config["run"]["preprocessing"])
    if size < config["image_size"]:  # with full-size views it takes too few steps to beat the untrained backbone
        for view in task.transform.transforms:
            crop = (view if hasattr(view, "transforms") else view.transform).transforms[0]
            assert isinstance(crop.scale, tuple | list)
            crop.scale = tuple(views["scale"])
    task.to("cuda" if torch.cuda.is_available() else "cpu")
    dataset = LightlyDataset(config["run"]["data"]["location"], transform=task.transform)

    def rate(workers: int, threads: int, deadline: float) -> dict[str, float]:
        torch.set_num_threads(threads)
        speed = train(task, dataset, workers, arguments.lr_factor, deadline, config["precision"] == "bf16")
        return {"workers": workers, "threads": threads, "images_per_second": speed}

    if arguments.seconds:
        result = rate(arguments.workers, arguments.threads, psutil.Process().create_time() + arguments.seconds)
    else:
        cores = len(psutil.Process().cpu_affinity())
        fractions = {(0, cores), (cores // 2, cores - cores // 2), (cores // 2, cores), (cores - 1, 1), (cores, cores)}
        trials = [rate(workers, threads, time.time() + 4) for workers, threads in sorted(fractions)]
        result = max(trials, key=lambda result: result["images_per_second"])
    arguments.out.mkdir(parents=True, exist_ok=True)
    save_model(backbone, str(arguments.out / "backbone.safetensors"))
    (arguments.out / "speed.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
