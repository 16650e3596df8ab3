"""The README.md of an export. It names no path, since exports are shared."""

from typing import NamedTuple

from torch import nn

from sslkit import __version__
from sslkit.data.images.standalone import get_band_indices
from sslkit.encoders.encoder import Encoder
from sslkit.encoders.joined_encoder import AnyMoleculeEncoder
from sslkit.export.contents import SELECTION, Export
from sslkit.prediction.storage import HEAD_CONFIG

MODEL_CARD_NAME = "README.md"


class ModelDescription(NamedTuple):
    """The parts of a card that depend on the kind of sample."""

    pipeline_tag: str
    title: str
    inputs: str
    usage: str
    verification: str


def describe_molecule_encoder(encoder: AnyMoleculeEncoder) -> ModelDescription:
    usage = "`embed(smiles)` gives a row of features for each of a list of SMILES."
    names = " + ".join(str(getattr(part, "architecture", part).name) for part in encoder.parts)
    return ModelDescription("graph-ml", f"A molecule encoder: {names}", "", usage, "reloaded")


def describe_image_encoder(encoder: Encoder) -> ModelDescription:
    settings = encoder.spec.preprocessing
    pixels = 'a uint8 RGB array, such as `numpy.array(PIL.Image.open("photo.jpg").convert("RGB"))`'
    if settings.levels:
        pixels = (
            f"a (height, width, {settings.channels}) array with the file's own values, and NaN where there are none"
        )
    bands = settings.reading.bands
    if bands:
        selection = (
            "all bands" if get_band_indices(settings.model_dump()) else "the bands that preprocessing.json names"
        )
        pixels = (
            f"a (height, width, bands) array with the file's own values in {selection}, of which it takes {len(bands)}"
        )
    tiles = f", as the mean over tiles of {settings.tile} px" if settings.tile else ""
    return ModelDescription(
        "image-feature-extraction",
        f"An image encoder: {encoder.spec.architecture.name}",
        f", for {settings.size} px inputs{tiles}",
        f"`embed(pixels)` gives one image's features, from {pixels}.",
        "ran this code when it wrote",
    )


def render_model_card(
    export: Export, encoder: nn.Module, description: ModelDescription, origin: str, scores: str, has_head: bool
) -> bytes:
    """`origin` and `scores` are Markdown."""
    millions = sum(value.numel() for value in encoder.parameters()) / 1e6
    tag, title, inputs, use, checked = description
    results = "features"
    if export.has_head:
        results = "predictions"
        tag = "image-classification"
        use = use.replace(
            "`embed(pixels)` gives one image's features",
            "`predict(pixels)` gives one image's probabilities or quantities",
        )
    if has_head:
        use += f" `{HEAD_CONFIG}` names the head's outputs."
    if SELECTION in export.files:
        scores += (
            f"\n\n`{SELECTION}` holds hashes of the labelled samples that selected or trained this encoder, so that "
            "sslkit refuses to test on them. Delete it before sharing if it must stay secret which samples those were."
        )
    return f"""\
---
library_name: {export.library.removesuffix("runtime")}
pipeline_tag: {tag}
---
# {title}

{millions:.1f}M parameters{inputs}. {origin}

## Scores

{scores}

## Use

```python
directory = "."  # where this file is
{export.snippet}```

{use}
sslkit {__version__} {checked} the export, and got the same {results}.
""".encode()
