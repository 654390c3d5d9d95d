"""Tests compile the database again for each set of defines or further rules. What cannot differ is done only once.

A node compiles too seldom for this to be worth the memory.
"""

from functools import lru_cache
from importlib import import_module

from elements import code


def share_work(monkeypatch):
    """Only for bundled files, so that the compiler's own tests run all of it."""
    parse, preprocess = import_module("overlog.parse"), import_module("overlog.preprocess")
    make_file, tokenize, read = preprocess._file, preprocess.tokenize, parse._statement
    kept_file, kept_tokens, kept_statement = (
        lru_cache(500)(make_file),
        lru_cache(500)(tokenize),
        lru_cache(10_000)(read),
    )

    def file(name, text, is_bundled=False):
        return (kept_file if is_bundled else make_file)(name, text, is_bundled)

    def tokens(file):
        return (kept_tokens if file.is_bundled else tokenize)(file)

    def statement(tokens, in_declaring_file=False):
        if tokens[0].position.file.is_bundled:
            return kept_statement(tuple(tokens), in_declaring_file)
        return read(tokens, in_declaring_file)

    monkeypatch.setattr(preprocess, "_file", file)
    monkeypatch.setattr(preprocess, "tokenize", tokens)
    monkeypatch.setattr(parse, "_statement", statement)
    monkeypatch.setattr(code, "compile", lru_cache(5000)(compile), raising=False)
