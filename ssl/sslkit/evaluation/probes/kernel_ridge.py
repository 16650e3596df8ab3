"""Ridge regression with the kernel exp(-|x - y|^2 / D) on D standardised features, about the targets' mean."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sslkit.errors import InputError
from sslkit.evaluation.probes.feature_dataset import FeatureDataset, FeatureScaler, ScoreFunction, get_rows_per_chunk
from sslkit.evaluation.splits import build_permutation

MAX_ROWS = 100_000  # each iteration takes every pair of them
CHOLESKY_ROWS = 5_000
LANDMARKS = 3_000
_MAX_CACHED_VALUES = 2**29  # of the kernel matrix; the rest is computed again in each iteration
_TOLERANCE = 1e-3
_MAX_ITERATIONS = 500


def compute_kernel(left: Tensor, right: Tensor) -> Tensor:
    width = left.shape[1]
    exponents = torch.addmm(right.square().sum(1), left, right.T, beta=-1 / width, alpha=2 / width)
    return exponents.sub_(left.square().sum(1, keepdim=True) / width).clamp_(-60, 0).exp_()


@dataclass(frozen=True)
class KernelModel:
    scaling: FeatureScaler
    rows: Tensor  # standardised training features
    weights: Tensor
    mean: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        parts = self.scaling(features).split(get_rows_per_chunk(self.rows, len(self.rows)))
        return torch.cat([compute_kernel(part, self.rows).double() @ self.weights + self.mean for part in parts])


class KernelRidge:
    def __init__(self, dataset: FeatureDataset) -> None:
        self.scaling = FeatureScaler.fit(dataset)
        expected = dataset.get_target_matrix().double()
        self.rows = torch.cat(list(map(self.scaling, dataset.iterate_chunks())))
        self.mean = expected.mean(0)
        self.target_matrix = expected - self.mean

    def fit(self, strength: float, start: ScoreFunction | None = None, roughly: bool = False) -> ScoreFunction:
        ridge = strength * len(self.rows)
        solve = self._solve_cholesky if len(self.rows) <= CHOLESKY_ROWS else self._solve_conjugate_gradients
        return KernelModel(self.scaling, self.rows, solve(ridge), self.mean)

    @cached_property
    def _matrix(self) -> Tensor:
        return compute_kernel(self.rows.double(), self.rows.double())

    def _solve_cholesky(self, ridge: float) -> Tensor:
        shifted = self._matrix.clone()
        shifted.diagonal().add_(ridge)
        return torch.cholesky_solve(self.target_matrix, torch.linalg.cholesky(shifted))

    def _solve_conjugate_gradients(self, ridge: float) -> Tensor:
        """The exact system, with the preconditioner of Frangella, Tropp and Udell (2023)."""
        blocks = self.rows.split(get_rows_per_chunk(self.rows, len(self.rows)))
        cached_blocks = [
            compute_kernel(block, self.rows)
            for block in blocks[: _MAX_CACHED_VALUES // (len(blocks[0]) * len(self.rows))]
        ]
        axes, values = self._solve_nystrom()
        damping = ((values[0] + ridge) / (values + ridge) - 1)[:, None]

        def multiply(vectors: Tensor) -> Tensor:
            parts = (
                cached_blocks[index] if index < len(cached_blocks) else compute_kernel(block, self.rows)
                for index, block in enumerate(blocks)
            )
            return torch.cat([part.double() @ vectors for part in parts]) + ridge * vectors

        solution = torch.zeros_like(self.target_matrix)
        residual = self.target_matrix
        direction = torch.zeros_like(self.target_matrix)
        inner_product = torch.ones_like(self.mean)
        for _ in range(_MAX_ITERATIONS):
            if (residual.norm(dim=0) <= _TOLERANCE * self.target_matrix.norm(dim=0)).all():
                return solution
            preconditioned = residual + axes @ (damping * (axes.T @ residual))
            previous = inner_product
            inner_product = (residual * preconditioned).sum(0)
            direction = preconditioned + (inner_product / previous).nan_to_num(0) * direction
            mapped = multiply(direction)
            step_size = (inner_product / (direction * mapped).sum(0)).nan_to_num(0)
            solution = solution + step_size * direction
            residual = residual - step_size * mapped
        raise InputError(f"kernel-ridge has not converged in {_MAX_ITERATIONS} iterations. Use another probe.")

    def _solve_nystrom(self) -> tuple[Tensor, Tensor]:
        """The Nyström approximation's eigenvectors and ascending eigenvalues."""
        landmarks = self.rows[build_permutation(len(self.rows))[: min(LANDMARKS, len(self.rows) // 4)]].double()
        core = compute_kernel(landmarks, landmarks)
        core.diagonal().add_(1e-6)
        factor = torch.linalg.solve_triangular(
            torch.linalg.cholesky(core), compute_kernel(landmarks, self.rows.double()), upper=False
        )
        values, vectors = torch.linalg.eigh(factor @ factor.T)
        usable = values > 1e-9 * values[-1]
        return factor.T @ (vectors[:, usable] / values[usable].sqrt()), values[usable]
