"""Other libraries' classes and ops, so that only an import line changes. See docs/migration.md."""

from . import apex, colossalai, deepspeed

__all__ = ["apex", "colossalai", "deepspeed"]
