"""Each method's loss and gradients, as the trainer computes them, against its paper's formula written out in float64.

The formulas use the bare timm model and the heads' raw layers, one sample or one pair at a time.
"""

import math
from itertools import product

import ot
import pytest
import torch
from torch import nn

from sslkit.methods import Batch, Progress
from sslkit.views.masks import sample_block_order
from sslkit.views.tiles import drop_colour, extract_tiles
from support import VARIANTS, assemble_training, build_tiny_settings, compute_gradients, load_first_samples

HALFWAY = Progress(step=5, total_steps=10, fraction=0.5)


def normalise_rows(vectors):
    return vectors / vectors.square().sum(-1, keepdim=True).sqrt()


def features(model, views):
    """(samples, views, width)."""
    return torch.cat([model(group.inputs).view(-1, group.count, model.num_features) for group in views], dim=1)


def apply_module(layers, values):
    flat = values.reshape(-1, values.shape[-1])
    for layer in layers:
        if isinstance(layer, nn.BatchNorm1d):
            flat = (flat - flat.mean(0)) / (flat.var(0, correction=0) + layer.eps).sqrt()
            flat = flat * layer.weight + layer.bias if layer.affine else flat
        else:
            flat = layer(flat)
    return flat.view(*values.shape[:-1], -1)


def log_softmax(logits):
    return logits - logits.exp().sum().log()


def mean(terms):
    return torch.stack(list(terms)).mean()


def compute_pot_codes(scores, epsilon):
    rows, columns = (ot.unif(size) for size in scores.shape)
    step_schedule = ot.bregman.sinkhorn_log(rows, columns, -scores.detach().numpy(), epsilon, numItermax=3, warn=False)
    return torch.from_numpy(step_schedule) * len(scores)


def simclr(method, views, batch):
    z = normalise_rows(apply_module(method.head, features(method.backbone.model, views.values())))
    all_views = list(product(range(len(z)), range(z.shape[1])))

    def term(sample, view, positive):
        weight = {other: (z[sample, view] @ z[other] / method.settings.temperature).exp() for other in all_views}
        negatives = sum(w for (other, _), w in weight.items() if other != sample)
        return -(weight[sample, positive] / (weight[sample, positive] + negatives)).log()

    return mean(term(*pair, positive) for pair in all_views for positive in range(z.shape[1]) if positive != pair[1])


def swav(method, views, batch):
    settings = method.settings
    prototypes = method.prototypes.weight
    scores = normalise_rows(apply_module(method.head, features(method.backbone.model, views.values()))) @ prototypes.T
    terms = []
    for source in range(2):
        joined = torch.cat([scores[:, source], method.queue[:, source] @ prototypes.T])
        codes = compute_pot_codes(joined, settings.epsilon)
        terms += [
            -codes[sample] @ log_softmax(scores[sample, view] / settings.temperature)
            for sample, view in product(range(len(scores)), range(scores.shape[1]))
            if view != source
        ]
    return mean(terms)


def byol(
    method, views, batch, compare=lambda prediction, targets, sample: (prediction - targets[sample]).square().sum()
):
    projections = apply_module(method.projector, features(method.backbone.model, views.values()))
    predictions = normalise_rows(apply_module(method.predictor, projections))
    teacher = features(method.teacher["backbone"].model, [views["global"]])
    targets = normalise_rows(apply_module(method.teacher["projector"], teacher))
    return 2 * mean(
        compare(predictions[sample, view], targets[:, source], sample)
        for sample, source, view in product(range(len(targets)), range(2), range(predictions.shape[1]))
        if view != source
    )


def mocov3(method, views, batch):
    return byol(method, views, batch, lambda query, keys, sample: -2 * 0.2 * log_softmax(keys @ query / 0.2)[sample])


def vicreg(method, views, batch):
    first, second = apply_module(method.head, features(method.backbone.model, views.values())).unbind(1)
    loss = 25 * (first - second).square().mean()
    for embeddings in (first, second):
        covariance = embeddings.T.cov()
        loss = loss + 25 / 2 * (1 - (covariance.diagonal() + 1e-4).sqrt()).clamp_min(0).mean()
        loss = loss + 2 * covariance.triu(1).square().sum() / len(covariance)
    return loss


def lejepa(method, views, batch):
    z = apply_module(method.head, features(method.backbone.model, views.values()))
    directions = normalise_rows(views["global"].keys[:1].fork("directions").split(5).normal(8).double())
    t = torch.linspace(-3, 3, 33, dtype=torch.float64)
    gaussian = (-t * t / 2).exp()

    def epps_pulley(values):
        characteristic = (1j * t * values[:, None]).exp().mean(0)
        return len(values) * torch.trapezoid((characteristic - gaussian).abs().square() * gaussian, t)

    invariance = mean((z[:, view] - (z[:, 0] + z[:, 1]) / 2).square().mean() for view in range(z.shape[1]))
    statistic = mean(epps_pulley(z[:, view] @ direction) for view in range(z.shape[1]) for direction in directions)
    return 0.95 * invariance + 0.05 * statistic


def ijepa(method, views, batch):
    vit = method.backbone.model
    predictor = method.predictor
    group = views["global"]
    contexts, blocks = method.sample_masks(group.keys, 4)
    terms = []
    for image, context, targets in zip(group.inputs.split(1), contexts, blocks.chunk(len(contexts)), strict=True):
        assert not set(context.tolist()) & set(targets.flatten().tolist())
        tokens = method.teacher["backbone"].model.forward_features(image)[0, 1:]
        tokens = tokens - tokens.mean(0) * method.settings.centre_targets
        tokens = (tokens - tokens.mean(1, keepdim=True)) / (tokens.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
        embedded = vit._pos_embed(vit.patch_embed(image))[:, [0, *(1 + context).tolist()]]
        seen = predictor.embed(vit.norm(vit.blocks(embedded)))[0]
        seen = torch.cat([seen[:1], seen[1:] + predictor.positions[context]])
        for block in targets:
            sequence = torch.cat([seen, predictor.mask_token + predictor.positions[block]])
            predicted = predictor.predict(predictor.norm(predictor.blocks(sequence[None])))[0, len(seen) :]
            errors = (predicted - tokens[block]).abs()
            terms.append(torch.where(errors < 1, errors.square() / 2, errors - 0.5).mean())
    return mean(terms)


def compute_gram_loss(method, tokens, inputs):
    anchor = method.gram_teacher["backbone"].model
    assert not torch.equal(anchor.cls_token, method.teacher["backbone"].model.cls_token)
    student, anchor = (normalise_rows(values[:, 1:]) for values in (tokens, anchor.forward_features(inputs)))
    return mean((own @ own.T - other @ other.T).square().mean() for own, other in zip(student, anchor, strict=True))


def dino_logits(head, values):
    cosines = normalise_rows(apply_module(head.mlp, values)) @ normalise_rows(head.prototypes.weight).T
    return cosines if head.gain is None else cosines * head.gain


TEACHER_TEMPERATURE = 0.04 + (0.07 - 0.04) * HALFWAY.fraction / 0.8


def dino_targets(method, logits, centre):
    if method.settings.balancing == "sinkhorn":
        return compute_pot_codes(logits, TEACHER_TEMPERATURE)
    return [log_softmax((row - centre) / TEACHER_TEMPERATURE).exp() for row in logits]


def dino(method, views, batch, students=None):
    students = features(method.backbone.model, views.values()) if students is None else students
    student = dino_logits(method.head, students)
    teacher = dino_logits(method.teacher["head"], features(method.teacher["backbone"].model, [views["global"]]))
    targets = [dino_targets(method, teacher[:, source], method.centre) for source in range(2)]
    return mean(
        -targets[source][sample] @ log_softmax(student[sample, view] / 0.1)
        for sample, source, view in product(range(len(student)), range(2), range(student.shape[1]))
        if view != source
    )


def dinov2(method, views, batch):
    vit = method.backbone.model
    group = views["global"]
    keys = group.keys[::2]
    prefix = vit.num_prefix_tokens
    rows = []
    slots = sample_block_order(keys, 4, 0.5)[:, :8]
    counts = []
    for sample, (selection, fraction) in enumerate(keys.fork("masked view").uniform(2).tolist()):
        rows.append(2 * sample + (selection < 0.5))
        counts.append(int(16 * (0.1 + 0.4 * fraction)))

    def hide(module, inputs, patches):
        patches = patches.clone()
        for row, indices, count in zip(rows, slots, counts, strict=True):
            for index in indices[:count]:
                patches[row, index // 4, index % 4] = method.mask_token
        return patches

    with vit.patch_embed.register_forward_hook(hide):
        tokens = vit.forward_features(group.inputs)
    classes = vit.forward_head(tokens).view(-1, 2, 16)
    image_loss = dino(method, views, batch, torch.cat([classes, features(vit, [views["local"]])], dim=1))
    if method.settings.gram_weight:
        image_loss = image_loss + 2 * compute_gram_loss(method, tokens, group.inputs)

    def masked_logits(head, tokens):
        logits = dino_logits(
            head, torch.stack([tokens[row, prefix + index] for row, index in zip(rows, slots, strict=True)])
        )
        return torch.cat([logit[:count] for logit, count in zip(logits, counts, strict=True)])

    name = "patch_head" if method.settings.separate_heads else "head"
    seen = masked_logits(method.teacher[name], method.teacher["backbone"].model.forward_features(group.inputs))
    targets = dino_targets(method, seen, method.patch_centre)
    predicted = masked_logits(getattr(method, name), tokens)
    fractions = [1 / count for count in counts for _ in range(count)]
    terms = zip(fractions, targets, predicted, strict=True)
    patch_loss = sum(-portion * target @ log_softmax(prediction / 0.1) for portion, target, prediction in terms) / len(
        group.inputs
    )

    def spread(points):
        nearest = [min((a - b).square().sum() for j, b in enumerate(points) if j != i) for i, a in enumerate(points)]
        return mean(-(distance + 1e-8).sqrt().log() for distance in nearest)

    return image_loss + patch_loss + 0.1 * sum(spread(normalise_rows(classes[:, view])) for view in range(2))


def deepcluster(method, views, batch):
    z = normalise_rows(apply_module(method.head, features(method.backbone.model, views.values())))
    terms = []
    for number, centroids in enumerate(method.centroids):
        balanced = compute_pot_codes(z[:, number % 2] @ centroids.T, 0.05)
        for sample, index in enumerate(batch.indices):
            stored = method.labels[index, number]
            label = stored if stored >= 0 else balanced[sample].argmax()
            terms += [-log_softmax(centroids @ view / 0.1)[label] for view in z[sample]]
    return mean(terms)


def mae(method, views, batch):
    vit = method.backbone.model
    decoder = method.decoder
    group = views["global"]
    terms = []
    for image, draws in zip(group.inputs, group.keys.fork("mask").uniform(16), strict=True):
        visible = sorted(draws.argsort()[:4].tolist())
        patches = [image[:, y : y + 4, x : x + 4] for y in range(0, 16, 4) for x in range(0, 16, 4)]
        embed = vit.patch_embed.proj
        tokens = [(embed.weight * patches[i]).sum((1, 2, 3)) + embed.bias + vit.pos_embed[0, 1 + i] for i in visible]
        encoded = decoder.embed(vit.norm(vit.blocks(torch.stack([vit.cls_token[0, 0], *tokens])[None]))[0])
        known = dict(zip(visible, encoded[1:], strict=True))
        sequence = [encoded[0]] + [known.get(i, decoder.mask_token) + decoder.positions[i] for i in range(16)]
        reconstructed = decoder.predict(decoder.norm(decoder.blocks(torch.stack(sequence)[None])))[0, 1:]
        for i in set(range(16)) - set(visible):
            target = patches[i].permute(1, 2, 0).flatten()
            terms.append((reconstructed[i] - (target - target.mean()) / (target.var() + 1e-6).sqrt()).square().mean())
    return mean(terms)


def patch_grids(method, views):
    patches = drop_colour(extract_tiles(views["global"], grid=3, size=8), 1).inputs
    centred = patches - patches.mean((1, 2, 3), keepdim=True)
    patches = centred / (centred.square().mean((1, 2, 3), keepdim=True) + 1e-2).sqrt()
    return method.backbone.model(patches).view(-1, 3, 3, method.backbone.width)


def context(method, views, batch):
    grids = patch_grids(method, views)
    terms = []
    for grid, first, second in product(grids, product(range(3), repeat=2), product(range(3), repeat=2)):
        if 0 < math.dist(first, second) < 2:
            index = 3 * (second[0] - first[0] + 1) + second[1] - first[1] + 1  # in reading order around the first
            logits = apply_module(method.head, torch.cat([grid[first], grid[second]]))
            terms.append(-log_softmax(logits)[index - (index > 4)])
    if method.settings.strangers:
        for sample, row, column in product(range(len(grids)), range(3), range(3)):
            pair = torch.cat([grids[sample, row, column], grids[sample - 1, row, column]])
            terms.append(-log_softmax(apply_module(method.head, pair))[8])
    return mean(terms)


def jigsaw(method, views, batch):
    pieces = apply_module(method.reduce, patch_grids(method, views).flatten(1, 2))
    answers = (6 * views["global"].keys.fork("puzzles").uniform(2)).long()
    terms = []
    for sample, puzzle in product(range(len(pieces)), range(2)):
        arranged = [pieces[sample, number] for number in method.orders[answers[sample, puzzle]]]
        terms.append(-log_softmax(apply_module(method.head, torch.cat(arranged)))[answers[sample, puzzle]])
        if method.settings.strangers:
            index = (answers[sample, 0] + puzzle) % 9
            arranged[index] = pieces[sample - 1, method.orders[answers[sample - 1, puzzle], index]]
            terms.append(-log_softmax(apply_module(method.head, torch.cat(arranged)))[6 + index])
    return mean(terms)


def exemplar(method, views, batch):
    z = apply_module(method.head, features(method.backbone.model, views.values()))
    classes = method.classes.weight
    temperature = method.settings.temperature
    logits = normalise_rows(z) @ normalise_rows(classes).T / temperature if temperature else z.clamp_min(0) @ classes.T
    return mean(-log_softmax(view)[index] for logit, index in zip(logits, batch.indices, strict=True) for view in logit)


def distill(method, views, batch):
    vit = method.backbone.model
    group = views["global"]
    pooled = []
    cells = []
    for row, tokens in enumerate(vit.forward_features(group.inputs)):
        sample, view = divmod(row, group.count)
        predicted = apply_module(method.head, vit.forward_head(tokens[None])[0])
        pooled.append((predicted - batch.targets["pooled"][sample]).square().mean())
        top, left, height, width, flipped, turns = batch.geometry["global"][sample, view].tolist()
        quarters = torch.arange(4).view(2, 2)  # of the crop, as they lie in the view
        quarters = (quarters.flip(1) if flipped else quarters).rot90(int(turns))
        for down, across in product(range(2), repeat=2):
            y, x = divmod(int(quarters[down, across]), 2)
            # How far the quarter's centre lies from the first of the map's 2 x 2 centres towards the second.
            y, x = (
                min(1, max(0, 2 * index - 0.5))
                for index in (top + height * (y + 0.5) / 2, left + width * (x + 0.5) / 2)
            )
            weights = torch.tensor([[(1 - y) * (1 - x), (1 - y) * x], [y * (1 - x), y * x]], dtype=torch.float64)
            own = tokens[1:].view(2, 2, 2, 2, -1)[down, :, across].mean((0, 1))
            target = (batch.targets["patches"][sample] * weights).sum((1, 2))
            cells.append((method.patch_head(own) - target).square().mean())
    return mean(pooled) + 0.5 * mean(cells)


_TILES = {"method__colour_dropping": 1, "method__standardise_patches": True}
_WARMING = {"method__final_teacher_temperature": 0.07, "method__temperature_warmup": 0.8}
_DINO = _WARMING | {"method__teacher_temperature": 0.04}
SETTINGS = {
    "context": _TILES,
    "dino": _DINO,
    "dinov2": _DINO | {"method__mask_ratio": [0.1, 0.5], "method__patch_weight": 1, "method__koleo_weight": 0.1},
    "deepcluster": {"method__temperature": 0.1},
    "distill": {"views__global__count": 2, "views__global__turn": 1},
    "jigsaw": _TILES,
    "mae": {"method__mask_ratio": 0.75, "method__normalise_targets": True},
}


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        *VARIANTS,
        ("exemplar", {"method__temperature": None}),
        ("vicreg", {"method__embedding_width": 4}),
        ("simclr", {"views__global__count": 3, "method__last_batch_norm": True}),
    ],
)
def test_loss_and_gradients(name, variant, images):
    settings = build_tiny_settings(name, precision="fp64", **SETTINGS.get(name, {}), **variant)
    settings |= {"backbone.args.drop_path_rate": 0, "backbone.uniform_drop_path": False}
    trainer, loader = assemble_training(name, images, settings)
    for step in range(3):  # so that the teacher lags, the centre has moved and the queue is full
        trainer.train_step(load_first_samples(trainer, loader, step))
    samples = load_first_samples(trainer, loader, 3)

    loss = trainer.gradients(samples, HALFWAY)["loss"]
    gradients = compute_gradients(trainer.method)
    batch = Batch(samples.indices, samples.geometry, HALFWAY, targets=trainer.gradients.targets(samples.indices))
    expected = globals()[name](trainer.method, samples.build_views(slice(None)), batch)
    expected.backward()

    assert loss.item() == pytest.approx(expected.item(), rel=1e-10)
    assert len(gradients) == sum(parameter.requires_grad for parameter in trainer.method.parameters())
    # timm resamples position tables in float32.
    torch.testing.assert_close(gradients, compute_gradients(trainer.method), rtol=1e-6, atol=1e-7)
