"""`p2node` without a command: one node."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from p2node._cli.signals import interrupt_once


def run_node(
    rules: Sequence[str], defines: Mapping[str, str], plugins: Sequence[str], no_replicas: bool, **settings: Any
) -> None:
    if no_replicas:
        defines = {**defines, "HOLDS_REPLICAS": "false"}
    interrupt_once()
    with suppress(KeyboardInterrupt):
        # These imports are most of a start, so Ctrl-C must already be handled.
        from overlog import bundle
        from p2node._network.launch import launch
        from p2node._network.rulebook import Rulebook
        from p2node._network.settings import Settings
        from p2node._programs import BUNDLED_FOLDERS, load_plugins

        load_plugins(plugins)
        launch(Rulebook([bundle(file, BUNDLED_FOLDERS) for file in rules], defines), Settings(**settings))
