"""Whatever bytes come as frames, as rules or as libSQL's requests, only our own errors are raised, and soon.

SOAK_FUZZ_SECONDS is the length for each. An input that fails is kept in pytest's temporary folder.
"""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.soak,
    pytest.mark.timeout(0),  # Its length is the user's choice.
    pytest.mark.skipif(not importlib.util.find_spec("atheris"), reason="needs atheris: pip install '.[soak]'"),
]

LEAST_INPUTS = 200  # More than there are examples.


@pytest.mark.parametrize("target", ["frames", "rules", "libsql"])
def test_only_our_own_errors_are_raised(target, tmp_path, announce):
    seconds, seed = int(os.environ.get("SOAK_FUZZ_SECONDS", 120)), int(os.environ.get("SOAK_SEED", 1))
    options = f"-max_total_time={seconds}", f"-seed={seed}", "-max_len=8192", "-timeout=30", "-rss_limit_mb=2048"
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "tests.soak.fuzzers",
            target,
            tmp_path / "corpus",
            *options,
            f"-artifact_prefix={tmp_path}/",
        ],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=seconds + 300,
    )
    assert result.returncode == 0, result.stdout[-6000:]
    inputs, edges = map(int, re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", result.stdout).groups())
    announce(f"fuzzed {target}, seed {seed}, {seconds} s: {inputs:,} inputs reached {edges:,} edges")
    assert inputs >= LEAST_INPUTS
