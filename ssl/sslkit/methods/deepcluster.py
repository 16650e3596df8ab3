"""DeepCluster v2 (Caron et al., 2020): cluster the stored embeddings, then predict a sample's cluster from any view."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from sslkit.methods import Backbone, Batch, Method, Outputs, Progress, Settings, Views, Workload
from sslkit.methods.heads import MLP
from sslkit.methods.kmeans import spherical_kmeans
from sslkit.methods.losses import precise, project, report_prototype_use
from sslkit.methods.sinkhorn import sinkhorn
from sslkit.methods.swav import SwAV
from sslkit.randomness import Keys

_NO_LABEL = -1
_EPSILON = 0.05


class DeepClusterSettings(Settings):
    centroids: PositiveInt = 3000
    clusterings: PositiveInt = 3
    kmeans_iterations: PositiveInt = 10
    memory: PositiveInt | None = None  # the samples between clusterings; by default, an epoch's
    temperature: PositiveFloat = 0.1
    hidden_widths: tuple[PositiveInt, ...] = (2048,)
    embedding_width: PositiveInt = 128


class DeepCluster(Method):
    settings_type = DeepClusterSettings
    settings: DeepClusterSettings
    views: ClassVar = SwAV.views
    view_counts: ClassVar = SwAV.view_counts
    couples_samples = True  # through the head's BatchNorm
    is_static = True
    centroids: Tensor
    labels: Tensor
    memory: Tensor
    owners: Tensor

    def __init__(self, settings: DeepClusterSettings, backbone: Backbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)
        width = settings.embedding_width
        length = min(samples, settings.memory or samples)
        self.head = MLP(backbone.width, *settings.hidden_widths, width, batch_norm=True)
        centroids = torch.randn(settings.clusterings, settings.centroids, width)
        self.register_buffer("centroids", F.normalize(centroids, dim=2))
        self.register_buffer("labels", torch.full((samples, settings.clusterings), _NO_LABEL))
        self.register_buffer("memory", torch.zeros(length, 2, width))  # the global views' embeddings, as they came
        self.register_buffer("owners", torch.zeros(length, dtype=torch.int64))

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        centroids = workload.prototypes(paper=3000)
        if not workload.is_short:
            return {"method": {"centroids": centroids, "memory": 2**21}}
        # With a few epochs in all, a clustering per epoch would leave the labels far behind the encoder.
        method = {"centroids": centroids, "memory": 8 * max(centroids, workload.batch_size), "kmeans_iterations": 5}
        return {"method": method | {"hidden_widths": [workload.head_width]}, "views": SwAV.fit(workload)["views"]}

    def encode(self, views: Views) -> Outputs:
        return {"features": self.backbone.encode_groups(views)}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        embeddings = F.normalize(precise(self.head(outputs["features"])), dim=2)  # (N, V, D)
        batch.report("embeddings", embeddings[:, :2])
        batch.report("owners", batch.indices)
        losses = []
        for index, (centroids, stored) in enumerate(zip(self.centroids, self.labels[batch.indices].T, strict=True)):
            scores = project(embeddings, centroids)  # (N, V, K)
            # A sample that the last clustering did not include gets a balanced assignment now, which prevents collapse
            # onto one centroid. The paper has a pass over the data before training instead.
            labels = stored.where(stored != _NO_LABEL, sinkhorn(scores[:, index % 2], _EPSILON, 3).argmax(1))
            logits = scores / self.settings.temperature
            losses.append(F.cross_entropy(logits.flatten(0, 1), labels.repeat_interleave(logits.shape[1])))
        report_prototype_use(batch, logits[:, :2].detach().softmax(2))
        return torch.stack(losses).mean()

    def after_step(self, progress: Progress, reports: dict[str, Tensor]) -> None:
        embeddings = reports["embeddings"][: len(self.memory)]
        owners = reports["owners"][: len(self.memory)]
        capacity = len(self.memory) // len(owners)  # in steps
        start = progress.step % capacity * len(owners)
        stop = start + len(owners)
        done = progress.step + 1
        self.memory[start:stop] = embeddings
        self.owners[start:stop] = owners
        if done % capacity == 0 or (done < capacity and done.bit_count() == 1):
            self._cluster(stop, progress.step)

    def _cluster(self, stored: int, step: int) -> None:
        found = []
        device = self.memory.device
        for number, centroids in enumerate(self.centroids):
            points = self.memory[:stored, number % 2]
            drawn = Keys.at(number, step, range(stored)).values.argsort()[: len(centroids)]
            start = torch.cat([points[drawn.to(device, non_blocking=True)], centroids[len(drawn) :]])
            moved, labels = spherical_kmeans(points, start, self.settings.kmeans_iterations)
            centroids.copy_(moved)
            found.append(labels)
        # The maximum resolves a sample that occurs twice because it replaced an unreadable one.
        owners = self.owners[:stored, None].expand(-1, len(found))
        self.labels.fill_(_NO_LABEL).scatter_reduce_(0, owners, torch.stack(found, dim=1), "amax")
