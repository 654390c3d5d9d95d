"""The former name of executions.py."""

from dbops.executor.executions import Executions as Shares

__all__ = ["Shares"]
