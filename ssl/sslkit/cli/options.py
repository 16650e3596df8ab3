"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ENCODER_HELP = (
    "A run, an export, a checkpoint file, a timm directory, timm:NAME or hf:REPO. "
    "Add @112px to resize its input, or @step=N for a run's snapshot. "
    "For molecules also morgan, rdkit-descriptors, or several joined with +."
)
EncoderName = Annotated[str, Argument(help=ENCODER_HELP)]
DATA_HELP = "An image or a directory of them, a table of paths, an array file, tar or Parquet shards, or a pack."
DATA_HELP += " Or molecules."
DataPath = Annotated[Path, Option(help=DATA_HELP)]
_METHODS_HELP = "simclr, mocov3, byol, vicreg, lejepa, swav, deepcluster, dino, dinov2, mae, ijepa, context, jigsaw"
_METHODS_HELP += ", exemplar, distill"
_METHODS_HELP += "; for molecules also descriptors, motif, attribute-masking, graph-context"
RecipeName = Annotated[str, Argument(help=f"auto, a method ({_METHODS_HELP}), a shipped recipe's name or a YAML file.")]
_BACKBONE_HELP = "A timm model name or package.module:factory. For molecules: gin, gcn, dmpnn or graph-transformer."
BackboneName = Annotated[str | None, Option(help=_BACKBONE_HELP)]
_STORED_BACKBONE_HELP = "The architecture of a checkpoint file, or the import path of a run's own backbone."
StoredBackbone = Annotated[str | None, Option(help=_STORED_BACKBONE_HELP)]
TensorBoard = Annotated[bool | None, Option(help="Also write TensorBoard event files to the run directory.")]
ImageSize = Annotated[int | None, Option(help="The encoder's input size in pixels.")]
AnySetting = Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Any other setting. Repeatable.")]
DataSetting = Annotated[list[str] | None, Option(metavar="data.NAME=VALUE", help="How to read the files. Repeatable.")]
TestPath = Annotated[Path | None, Option(help="The same for testing. Default: cross-validation of --train.")]
Target = Annotated[list[str] | None, Option(metavar="COLUMN", help="What to predict. Repeatable. Default: label.")]
Group = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="Split, resample and report by this. Repeatable. Default: group.")
]
Task = Annotated[str | None, Option(help="classification, multi-label, regression or segmentation, if not evident.")]
Split = Annotated[
    str | None,
    Option(help="For molecules without --test: scaffold (default), scaffold-folds, scaffold-repeats or random."),
]
RunPath = Annotated[Path, Option(help="The run directory. The same command resumes it.")]
BatchSize = Annotated[int | None, Option(help="The global batch, over all processes.")]
Epochs = Annotated[int | None, Option(help="The run's length in passes over the data.")]
Steps = Annotated[int | None, Option(help="The run's length in steps.")]
Duration = Annotated[str | None, Option(help="Fit the schedule into this much training, such as 10m.")]
Seed = Annotated[int | None, Option(help="Determines the initial weights, the order and the views.")]
Wandb = Annotated[str | None, Option(metavar="PROJECT", help="Also log to this wandb project.")]
Features = Annotated[str, Option(help="pooled (the model's output), class, patches or class+patches.")]
Blocks = Annotated[int, Option(help="Join the features of this many last blocks.")]
Baseline = Annotated[bool, Option(help="Score the untrained backbone too.")]
LABELLED_HELP = "Class directories, other data with a column of labels, or a directory of images/ and masks/."
_PROBES_HELP = "Default: linear,knn. Also ridge, lasso, elastic-net, svm, kernel-ridge, sgd, forest, extra-trees"
_PROBES_HELP += ", auto, and for masks unet."
Probes = Annotated[list[str] | None, Option(metavar="NAME,...", help=_PROBES_HELP)]
Ignore = Annotated[list[str] | None, Option(metavar="VALUE", help="Marks a mask's unlabelled pixels.")]
Bands = Annotated[str | None, Option(metavar="RED,GREEN,BLUE", help="The channels to show, by index or name.")]
TileSamples = Annotated[bool, Option("--per-tile", help="Each tile is a sample.")]
ClusterSeed = Annotated[int, Option(help="Determines the clusters.")]
OptionalTable = Annotated[Path | None, Option(help="A .csv. Default: print the samples.")]
Log = Annotated[bool, Option("--log", help="Fit and score quantities as their log10.")]
