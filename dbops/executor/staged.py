"""Moved."""

from dbops.model.errors import MAX_ROW_BYTES

__all__ = ["MAX_ROW_BYTES"]
