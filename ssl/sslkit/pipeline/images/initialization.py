"""Image encoders that a run builds on: the one that it continues, and its teacher."""

from contextlib import suppress
from dataclasses import replace

from sslkit.config.encoder_references import parse_encoder_reference
from sslkit.config.schema import ConfigTree, Recipe, merge_configs
from sslkit.data.images.statistics import check_source_matches_spec
from sslkit.data.sources import Source
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.adaptation import fit_scaling
from sslkit.encoders.architectures import Architecture
from sslkit.encoders.encoder import Encoder
from sslkit.errors import InputError
from sslkit.pipeline.encoder_loading import load_image_encoder
from sslkit.pipeline.initialization import apply_fixed_settings
from sslkit.training.teacher_cache import TeacherInference

_TEACHER_SIZES = (112, 224, 448)  # whole numbers of 8, 14 and 16 px patches


_TEACHER_TIME_FRACTION = 1 / 3


def load_initial_image_encoder(name: str, size: int | None, backbone: Architecture | None) -> Encoder:
    """`size` applies unless `name` has one, and `backbone` if `name` is a checkpoint file without one."""
    reference = parse_encoder_reference(name)
    if size and not reference.size:
        reference = replace(reference, size=size, has_unit=True)
    if reference.is_file and not reference.backbone:
        reference = replace(reference, backbone=backbone)
    return load_image_encoder(reference)


def apply_initial_encoder_settings(start: Encoder, user_config: ConfigTree) -> ConfigTree:
    """The initial encoder fixes the backbone and the image size, and gives defaults for `data.*` and `gentle`."""
    fixed = {"backbone": start.spec.architecture.model_dump(mode="json"), "image_size": start.spec.preprocessing.size}
    data = start.spec.preprocessing.get_data_settings(user_config.get("data", {}))
    return merge_configs(apply_fixed_settings(user_config, fixed), {"data": data})


def load_teacher(recipe: Recipe, source: Source, context: DistributedContext) -> Encoder:
    """Load the teacher at about the student's input size, which limits its cost, unless its name has a size."""
    name = recipe.teacher
    assert name is not None
    teacher = load_image_encoder(name)
    size = next((side_length for side_length in _TEACHER_SIZES if side_length >= recipe.image_size), None)
    if size and size < teacher.spec.preprocessing.size and not parse_encoder_reference(name).size:
        with suppress(InputError):  # some take one size only
            teacher = load_image_encoder(f"{name}@{size}px")
    teacher = fit_scaling(teacher, source, recipe.data.scaling, context, name)
    check_source_matches_spec(source, teacher.spec.preprocessing)
    return teacher


def choose_teacher_sample_count(teacher: Encoder, recipe: Recipe, samples: int, context: DistributedContext) -> int:
    """How many samples to embed: no more than the run will see, or than fit in the teacher's share of the time."""
    if not (recipe.duration and recipe.lesson):
        return recipe.steps * recipe.batch_size if recipe.steps else samples
    inference = TeacherInference(teacher, recipe.lesson, recipe.precision, context.device)
    speed = context.size * inference.measure_images_per_second()
    return max(recipe.batch_size, int(_TEACHER_TIME_FRACTION * recipe.duration * speed))
