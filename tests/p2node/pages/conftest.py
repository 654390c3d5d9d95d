from tests.p2node.pages.browser import browser

__all__ = ["browser"]
