"""The client's side of batch jobs."""
