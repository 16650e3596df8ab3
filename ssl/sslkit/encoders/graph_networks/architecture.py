"""The settings of a graph network."""

from typing import Literal, Self

from pydantic import Field, model_validator

from sslkit.settings import Settings

NetworkName = Literal["gin", "gcn", "dmpnn", "graph-transformer"]


_TRANSFORMER_SETTINGS = ("structure", "heads", "walk_steps", "attention_dropout")


class GraphArchitecture(Settings):
    name: NetworkName = "gin"
    width: int = Field(300, ge=1, le=4096)
    depth: int = Field(5, ge=1, le=64)
    pooling: Literal["mean", "sum", "max", "sum+max"] = "sum+max"  # a sum counts features, and a max detects them
    virtual_node: bool = False
    structure: Literal["diffusion", "shortest-path", "chromatic"] = "shortest-path"
    heads: int = Field(4, ge=1)
    walk_steps: int = Field(16, ge=1, le=64)
    attention_dropout: float = Field(0.0, ge=0, lt=1)

    @model_validator(mode="after")
    def _check_settings_apply(self) -> Self:
        is_transformer = self.name == "graph-transformer"
        for name in ("virtual_node",) if is_transformer else _TRANSFORMER_SETTINGS:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{self.name} has no {name}")
        if self.name == "dmpnn" and self.virtual_node:
            raise ValueError("dmpnn has no virtual_node")
        if is_transformer and self.width % self.heads:
            raise ValueError(f"a width of {self.width} does not divide among {self.heads} heads")
        return self

    @property
    def feature_width(self) -> int:
        return self.width * len(self.pooling.split("+"))
