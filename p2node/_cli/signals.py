"""Lets a command that owns files or processes clean up, however it is told to stop."""

import signal

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


def interrupt_once() -> None:
    """Make the first Ctrl-C or SIGTERM raise KeyboardInterrupt, and keep later ones from disturbing what follows."""

    def interrupt(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in _STOP_SIGNALS:
        signal.signal(number, interrupt)
