"""The errors that the runtime raises."""


class Error(Exception):
    """The base of every error that p2node raises."""


class CodecError(Error):
    """Bytes that hold no value, or a value that cannot be sent."""


class WiringError(Error):
    """An element graph whose ports do not fit."""


class Refused(Error):
    """An outside tuple that the program cannot take. Nothing changed."""


class StoreError(Error):
    """The store cannot be used."""


class Halt(Error):
    """The node must stop without syncing or sending: half a step would be worse than none."""
