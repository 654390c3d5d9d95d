"""Settings for Django's runtests.py, and a runner that records each test's outcome."""

import json
import os
import unittest
from pathlib import Path

from django.test.runner import DiscoverRunner

from tests.suites.comparison import PASSED

_ENGINE = {"sqlite": "django.db.backends.sqlite3", "p2node": "p2node.django"}[os.environ["SUITE_DATABASE"]]

DATABASES = {alias: {"ENGINE": _ENGINE, "NAME": alias} for alias in ("default", "other")}
SECRET_KEY = "suites"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
USE_TZ = False
TEST_RUNNER = f"{__name__}.Runner"


class Result(unittest.TextTestResult):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.passed = []

    def addSuccess(self, test):
        super().addSuccess(test)
        self.passed.append(test.id())


class Runner(DiscoverRunner):
    def get_resultclass(self):
        return Result

    def suite_result(self, suite, result, **options):
        outcomes = dict.fromkeys(result.passed, PASSED)
        for kind, tests in ("skipped", result.skipped), ("failed", result.failures + result.errors):
            for test, text in tests:
                name = getattr(test, "test_case", test).id()  # A subtest counts against its test.
                outcomes[name] = f"{kind}: {text.strip().splitlines()[-1]}"
        Path(os.environ["SUITE_OUTCOMES"]).write_text(json.dumps(outcomes, indent=0))
        return super().suite_result(suite, result, **options)
