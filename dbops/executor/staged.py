"""The former name of driver.py."""

from dbops.executor.driver import Driver as Job
from dbops.model.errors import MAX_ROW_BYTES

__all__ = ["MAX_ROW_BYTES", "Job"]
