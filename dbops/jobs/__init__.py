"""Batch jobs: steps of Python that run where their records' rows are."""
