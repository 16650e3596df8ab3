"""Loads an encoder."""

from collections.abc import Sequence

from torch import nn

from sslkit.argument_types import check_argument_types
from sslkit.config.loader import BackboneLike
from sslkit.files import PathLike
from sslkit.pipeline.encoder_loading import build_encoder_reference, resolve_encoder
from sslkit.pipeline.modality import AnyEncoder


@check_argument_types
def load_encoder(
    encoder: PathLike | nn.Module,
    *,
    backbone: BackboneLike | None = None,
    image_size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> AnyEncoder:
    """Load a frozen `torch.nn.Module` together with its preprocessing.

    Args:
        encoder: A run or export directory, a checkpoint file, a timm directory, `timm:NAME`, `hf:REPO`, or a module
            that maps images to features, which is copied. `RUN@last` is a run's last encoder where it kept another,
            `RUN@init` the one that it started from, and `RUN@step=N` a snapshot. Any name may end in an input size such
            as `@112px`.
        backbone: The architecture of a checkpoint file, or the import path or module of a run's own backbone.
        image_size: The input size in pixels.
        mean: For a checkpoint file or a module: each channel's mean, of values in [0, 1]. The default is ImageNet's.
        std: The standard deviations that go with `mean`.

    Returns:
        The encoder. `encoder(encoder.preprocess(image)[None])` gives an image's features.

    Raises:
        InputError: If the name resolves to nothing, or its files are damaged.
    """
    return resolve_encoder(build_encoder_reference(encoder, backbone, size=image_size, mean=mean, std=std))
