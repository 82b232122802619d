"""Knob templates: write the schedule as `template(sch, cfg)`, and leave some of its choices to the tuner."""

from tilewright.tasks.template.config import ConfigEntity, ConfigSpace, FallbackConfigEntity
from tilewright.tasks.template.entities import (
    AnnotateEntity,
    InstantiationError,
    OtherOptionEntity,
    ReorderEntity,
    SplitEntity,
)
from tilewright.tasks.template.space import TemplateSpace, config_space, instantiate

__all__ = [
    "AnnotateEntity",
    "ConfigEntity",
    "ConfigSpace",
    "FallbackConfigEntity",
    "InstantiationError",
    "OtherOptionEntity",
    "ReorderEntity",
    "SplitEntity",
    "TemplateSpace",
    "config_space",
    "instantiate",
]
