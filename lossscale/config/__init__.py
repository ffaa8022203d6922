"""Optimizers, schedules and mixed precision from configuration in PaddleClas's format."""

from lossscale.config.amp import build_mixed_precision
from lossscale.config.builder import build_optimizer
from lossscale.config.fields import ConfigError
from lossscale.config.files import load_config
from lossscale.config.migration import migrate_state
from lossscale.config.schedules import build_schedule

__all__ = ["ConfigError", "build_mixed_precision", "build_optimizer", "build_schedule", "load_config", "migrate_state"]
