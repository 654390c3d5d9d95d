"""The plugin of wordcount.olg: a function and an element."""

import re

import p2node


@p2node.function
def f_words(text):
    """A function maps values to a value, and remembers nothing."""
    return re.findall(r"\w+", text.casefold())


@p2node.element
class Tally:
    """An element takes events and yields events, and may keep state. This one keeps it in the node's store."""

    def __init__(self, context):
        self.context = context

    def __call__(self, event):
        node, word, client = event.fields
        store = self.context.write()
        store.execute("CREATE TABLE IF NOT EXISTS tally (word TEXT PRIMARY KEY, times INTEGER)")
        store.execute("INSERT INTO tally VALUES (?, 1) ON CONFLICT DO UPDATE SET times = times + 1", (word,))
        [(times,)] = store.execute("SELECT times FROM tally WHERE word = ?", (word,))
        yield node, word, times, client
