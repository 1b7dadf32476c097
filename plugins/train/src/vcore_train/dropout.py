"""Dropout of a sample's conditions: its caption alone, its picture alone, or both."""

from collections.abc import Collection

import torch

from vcore.errors import VcoreError
from vcore.trainable import Row, Trainable
from vcore_train.config import Config
from vcore_train.seeds import generator_for


def check_dropout(config: Config, trainable: Trainable, columns: Collection[str]) -> None:
    """`columns` are those that every row has."""
    for name in ("caption_dropout", "joint_dropout"):
        if getattr(config, name) and not trainable.text_parts:
            raise VcoreError(f"this model reads no captions, so leave out {name}")
    for name in ("image_dropout", "joint_dropout"):
        if getattr(config, name) and not set(trainable.image_columns).intersection(columns):
            raise VcoreError(f"{name} needs a model that reads a picture, and one in every row of the data")


def after_dropout(row: Row, empty: Row | None, trainable: Trainable, config: Config, step: int, place: int) -> Row:
    """One draw chooses among the three cases. `empty` holds the empty prompt's columns."""
    text, image, both = config.caption_dropout, config.image_dropout, config.joint_dropout
    if not text + image + both:
        return row
    drawn = torch.rand((), generator=generator_for(config.seed, "dropout", step, place))
    if drawn < text + both:
        row = {**row, **(empty or {})}
    return trainable.without_image(row) if text <= drawn < text + both + image else row
