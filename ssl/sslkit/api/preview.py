"""Summarises a dataset and draws its augmented views."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sslkit.argument_types import check_argument_types
from sslkit.config.loader import BackboneLike, Overrides, RecipeLike, load_user_config
from sslkit.console import logger
from sslkit.data.labels.masks import find_images_directory
from sslkit.data.output_guard import check_not_an_input
from sslkit.data.sources import Data
from sslkit.distributed.context import get_distributed_context
from sslkit.errors import InputError
from sslkit.files import PathLike, atomic_write, resolve_output_path
from sslkit.pipeline.preparation import prepare_run
from sslkit.training.run_directory import RunDirectory


@check_argument_types
def preview(
    recipe: RecipeLike,
    data: Data,
    out: PathLike = "sslkit-preview.png",
    *,
    backbone: BackboneLike | None = None,
    image_size: int | None = None,
    examine: int = 2000,
    bands: str | Sequence[int | str] | None = None,
    set: Overrides = (),
) -> dict[str, Any]:
    """Draw some samples beside their views, and print a summary of the data.

    Args:
        recipe: A method's name or class, a shipped recipe's name or a YAML file.
        data: A path, a torch `Dataset` or a list of SMILES.
        out: A .png file to write.
        backbone: A timm model name, `package.module:factory`, a factory or a module. For molecules, `gin`, `gcn`,
            `dmpnn` or `graph-transformer`.
        image_size: The encoder's input size in pixels.
        examine: The number of randomly drawn images that the summary is based on.
        bands: The channels to show as red, green and blue, by index or name. The default is true colour, if known.
        set: Any other settings, as for `pretrain`.

    Returns:
        The summary: counts, sizes, channels, the intensity range, classes and unreadable files.

    Raises:
        InputError: If a path, setting or file cannot be used.
    """
    path = resolve_output_path(out, directory=False)
    if path.suffix.lower() != ".png":
        raise InputError(f"The preview is a PNG image, so {path} must end in .png.")
    if examine < 1:
        raise InputError(f"--examine must be at least 1, not {examine}.")
    user_config = load_user_config(recipe, {"backbone": backbone, "image_size": image_size}, set)
    context = get_distributed_context()
    masked_images = find_images_directory(data)
    with TemporaryDirectory() as unused:
        setup = prepare_run(
            user_config, masked_images or data, None, RunDirectory(Path(unused)), context, context.hardware
        )
    check_not_an_input(path, setup.source, data)
    summary, lines, image = setup.with_display_bands(bands).build_preview(examine, bool(masked_images))
    with atomic_write(path) as partial:
        image.save(partial, "PNG")
    logger.info("\n".join([*lines, *setup.choices, f"Views: {path}"]))
    return summary
