"""Applies a predictor."""

from typing import Any

from sslkit.argument_types import check_argument_types
from sslkit.config.loader import BackboneLike, Overrides
from sslkit.data.sources import Data
from sslkit.distributed.context import get_distributed_context
from sslkit.distributed.runtime_errors import translate_runtime_errors
from sslkit.files import PathLike
from sslkit.pipeline.encoder_loading import build_encoder_references
from sslkit.pipeline.predicting import prepare_prediction, run_prediction


@check_argument_types
@translate_runtime_errors()
def predict(
    run: PathLike,
    data: Data,
    out: PathLike | None = None,
    *,
    per_tile: bool = False,
    coverage: float | None = None,
    confidence: bool = False,
    backbone: BackboneLike | None = None,
    set: Overrides = (),
) -> dict[str, list[Any]]:
    """Apply a predictor to every readable sample.

    Args:
        run: The `save` of `probe`, the `out` of `finetune`, or an export of either.
        data: A path, a torch `Dataset` or a list of SMILES.
        out: A .csv file for a table. For masks: a directory, or for one image a .tif or .png file.
        per_tile: A table row per tile, with its map coordinates, instead of one per image.
        coverage: The fraction of samples whose set or interval is to hold the true value. The default is 0.9.
        confidence: Whether to write, beside each mask, the probability of each pixel's class.
        backbone: The import path or module of the predictor's own backbone.
        set: Changes to the encoder's `data.*` settings.

    Returns:
        Columns by name. `predicted NAME` is a quantity or a probability, and `predicted` is the likeliest class.
        For masks, `mask` holds the written files.

    Raises:
        InputError: If a path, setting or file cannot be used.
    """
    (reference,) = build_encoder_references([run], backbone)
    context = get_distributed_context()
    request = prepare_prediction(reference, data, out, per_tile, coverage, confidence, set, context)
    return run_prediction(request, context)
