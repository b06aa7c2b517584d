"""Reports a run's stages on stderr, and times them for the summary."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text


class Progress:
    """Shows a live bar of the engine's tasks on a terminal, and otherwise logs each stage's start and end."""

    def __init__(
        self, get_task_progress: Callable[[], tuple[int, int]] = lambda: (0, 0), *, quiet: bool = False
    ) -> None:
        self.seconds: dict[str, float] = {}
        self._get_task_progress = get_task_progress
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, soft_wrap=True)
        self._start_time = time.perf_counter()

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start_time

    @contextmanager
    def track_stage(self, name: str) -> Iterator[None]:
        """Time a stage. The durations of stages with the same `name` are summed."""
        start = self.elapsed_seconds

        def render_bar() -> Table:
            completed, total = self._get_task_progress()
            bar = ProgressBar(total=total or None, completed=completed, width=30)
            task_counts = f"{completed}/{total} tasks" if total else ""
            row = Table.grid(padding=(0, 1))
            row.add_row(Text(name), bar, task_counts, f"{self.elapsed_seconds - start:.0f} s")
            return row

        if self._console.is_terminal and not self._console.quiet:
            with Live(
                get_renderable=render_bar, console=self._console, transient=True, redirect_stdout=False
            ):
                yield
        else:
            self._console.print(f"{name}...")
            yield
        seconds = self.elapsed_seconds - start
        self.seconds[name] = self.seconds.get(name, 0) + seconds
        self._console.print(f"{name}: {seconds:.1f} s", style="dim")
