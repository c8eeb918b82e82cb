"""Running one task in a thread pool."""

from collections.abc import Callable

from synergy_cli.core import parallel


def run_in_pool[R](jobs: int | None, task: Callable[[], R]) -> R:
    """Run `task` in a pool of up to `jobs` threads, so that `parallel_map` uses them and an interrupt cancels it."""
    pool = parallel.ThreadPool(min(jobs or parallel.get_cpu_count(), parallel.get_cpu_count()))
    try:
        return parallel.wait_for_result(pool.executor.submit(task))
    finally:
        pool.stop()
