"""What the commands that change the catalog share."""

from p2node._client.requests import request

__all__ = ["request"]
