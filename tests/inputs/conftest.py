from dataclasses import replace

import pytest


@pytest.fixture(autouse=True)
def disable_driver_reads(request, monkeypatch):
    """Make Spark read the files: its driver would otherwise read small tables with the local engine."""
    if "runner" in request.fixturenames and request.getfixturevalue("engine") == "spark":
        runner = request.getfixturevalue("runner")
        read = runner.read_files
        monkeypatch.setattr(
            runner, "read_files", lambda *arguments: replace(read(*arguments), driver_frame=None)
        )
