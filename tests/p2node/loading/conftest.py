import pytest

from p2node._loading import reader, source
from p2node._loading.reader import Reader
from p2node._loading.records import Options


class Read:
    def __init__(self, path, surveys_all=False, can_start_again=False, adopted=None, **options):
        self.notes = []
        options.setdefault("table_columns", {name: kind.is_number for name, kind in (adopted or {}).items()})
        with Reader(str(path), Options(**options), self.notes.append, surveys_all) as opened:
            opened.adopt(adopted or {})
            columns = opened.settle()
            batches = list(opened.batches(can_start_again))
        self.names, self.types = [column.name for column in columns], [column.type.value for column in columns]
        self.lines = [line for batch in batches for line in batch.lines]
        self.rows = [row for batch in batches for row in batch.rows]
        self.bad = dict(row for batch in batches for row in batch.bad_rows)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        return Read(tmp_path / "file", **options)

    return read


@pytest.fixture
def tiny_sample(monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 64)
    monkeypatch.setattr(source, "FIRST_BLOCK_BYTES", 64)
    monkeypatch.setattr(reader, "SAMPLE_CHARACTERS", 64)
