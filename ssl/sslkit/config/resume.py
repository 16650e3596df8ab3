"""Checks a repeated command against the run that it continues."""

import shlex
from pathlib import Path

from sslkit.config.schema import LENGTH_SETTINGS, BaseRecipe, ConfigTree, merge_configs, validate_recipe
from sslkit.data.sampler import clamp_batch_size
from sslkit.data.sources import Source
from sslkit.distributed.context import DistributedContext
from sslkit.errors import InputError
from sslkit.settings import flatten_config

_AUTOMATIC_VALUES = {"precision": "auto", "resident": None, "preset": "auto", "keep": "auto"}


def resolve_resumed_recipe[AnyRecipe: BaseRecipe](
    recipe_type: type[AnyRecipe],
    config: ConfigTree,
    user_config: ConfigTree,
    source: Source,
    out: Path,
    context: DistributedContext,
) -> AnyRecipe:
    """Return the saved recipe with the user's `runtime` settings. Any other user setting must equal the saved one."""
    saved = {key: value for key, value in config.items() if key != "run"}
    method = saved["method"]["name"]
    data = config["run"]["data"]
    is_supervised = method == "finetune"
    if user_config["method"]["name"] != method:
        raise InputError(
            f"{out} holds a {method} run, not a {user_config['method']['name']} one. Choose another --out."
        )
    if data["fingerprint"] != source.fingerprint:
        traits = source.identity_description + ", or their labels" * is_supervised
        raise InputError(
            f"{out} holds a run on other data: {data['samples']:,} {source.noun} in {data['location']}. The "
            f"{len(source):,} in {source.location} differ from those in their {traits}. Choose another --out."
        )
    digest = context.run_and_broadcast(source.compute_content_digest) if data.get("content") else None
    if digest and digest != data["content"]:
        raise InputError(
            f"{out} holds a run on other data: the {source.noun} in {source.location} have the names and sizes of "
            f"those in {data['location']}, but other content. Choose another --out."
        )
    samples = source.count_training_samples(data["tiles_per_image"])
    user_config = {key: value for key, value in user_config.items() if (key, value) not in _AUTOMATIC_VALUES.items()}
    recipe = validate_recipe(recipe_type, merge_configs(saved, user_config))
    recipe = recipe.model_copy(
        update={"batch_size": clamp_batch_size(recipe.batch_size, recipe.count_used_samples(samples))}
    )
    before = flatten_config(validate_recipe(recipe_type, saved).to_dict())
    after = flatten_config(recipe.to_dict())
    changed = [name for name in after if not name.startswith("runtime.") and before.get(name) != after[name]]
    if not changed:
        return recipe
    differences = "; ".join(f"{name} is {before.get(name)}, not {after[name]}" for name in changed[:6])
    advice = "Choose another --out."
    if set(changed) <= set(LENGTH_SETTINGS) and not is_supervised:
        length = next(f"--{name} {after[name]:.10g}" for name in LENGTH_SETTINGS if after[name] is not None)
        words = ["sslkit", "pretrain", str(out / "config.yaml"), "--extend", str(out), "--data", source.location]
        command = shlex.join([*words, *(["--val", config["run"]["val"]] if "val" in config["run"] else [])])
        advice = f"Its schedule was fitted to that length. To train on from its state: {command} {length} --out NEW"
    raise InputError(f"{out} holds a run with other settings: {differences}. {advice}")
