"""Prints each check as it is made, and remembers those that failed."""

import contextlib
import time
import traceback


class Report:
    def __init__(self):
        self.passed, self.failed = 0, []

    def check(self, holds, claim, measured):
        print(f"  {'ok  ' if holds else 'FAIL'} {claim}: {measured}")
        if holds:
            self.passed += 1
        else:
            self.failed.append(claim)

    @contextlib.contextmanager
    def section(self, title):
        """An exception fails the section and lets the next one run, since a boot takes minutes."""
        print(title)
        start = time.monotonic()
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.check(False, title, repr(error))
        print(f"  ({time.monotonic() - start:.0f} s)")


def megabytes(count):
    return f"{count / 1e6:.1f} MB"
