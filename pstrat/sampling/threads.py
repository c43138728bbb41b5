"""Running chains in parallel on threads. The kernels release the GIL."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from pstrat.sampling.chain import Chain
from pstrat.sampling.cores import limit_blas_threads
from pstrat.sampling.draws import Draws

#: The target duration of one kernel call. Progress and interrupts are handled between calls.
_TIME_SLICE_SECONDS = 0.05


def run_chains(
    chains: list[Chain], n_draws: int, thin: int, cores: int, report_progress: Callable[[int], None]
) -> tuple[list[Draws], bool]:
    """Complete each chain's warm-up, and then take `n_draws` draws from it.

    The threads take the chains round-robin from a queue. No thread is then idle for long, and the
    chains have similar lengths if interrupted.

    Parameters
    ----------
    chains : list of Chain
    n_draws : int
        Draws per chain.
    thin : int
        Sweeps per draw.
    cores : int
        The maximum number of threads.
    report_progress : callable
        Called from the worker threads, with the number of sweeps just completed.

    Returns
    -------
    traces : list of Draws
        One for each chain that has draws. If interrupted, they are truncated to equal lengths.
    interrupted : bool
        Whether a KeyboardInterrupt stopped the sampling.
    """
    batches: list[list[Draws]] = [[] for _ in chains]
    stop_event = threading.Event()

    remaining_draws = [n_draws] * len(chains)
    pending_indices: queue.SimpleQueue[int] = queue.SimpleQueue()
    for k in range(len(chains)):
        pending_indices.put(k)

    def run_worker() -> None:
        batch_sweeps = 1
        while not stop_event.is_set():
            try:
                k = pending_indices.get_nowait()
            except queue.Empty:
                return
            chain, start_time = chains[k], time.perf_counter()
            if chain.n_tuned < chain.tune:
                n_sweeps = min(batch_sweeps, chain.tune - chain.n_tuned)
                chain.warm_up(n_sweeps)
            else:
                batch_draws = min(max(batch_sweeps // thin, 1), remaining_draws[k])
                batches[k].append(chain.draw_samples(batch_draws, thin))
                remaining_draws[k] -= batch_draws
                n_sweeps = batch_draws * thin
            if remaining_draws[k]:
                pending_indices.put(k)
            report_progress(n_sweeps)
            sweeps_per_slice = n_sweeps * _TIME_SLICE_SECONDS / (time.perf_counter() - start_time)
            batch_sweeps = max(1, min(int(sweeps_per_slice), 4 * batch_sweeps, 250 * thin))

    n_workers = min(cores, len(chains))
    with limit_blas_threads(), ThreadPoolExecutor(n_workers) as pool:
        try:
            futures = [pool.submit(run_worker) for _ in range(n_workers)]
            # On Windows, Ctrl-C cannot interrupt a wait that has no timeout.
            while wait(futures, 0.5, FIRST_EXCEPTION).not_done:
                if any(future.done() and future.exception() for future in futures):
                    break
            interrupted = False
        except KeyboardInterrupt:
            interrupted = True
        finally:
            stop_event.set()
    if not interrupted:
        for future in futures:
            future.result()
    traces = [Draws.concatenate_draws(chain_batches) for chain_batches in batches if chain_batches]
    min_length = min(map(len, traces), default=0)
    return [trace[:min_length] if interrupted else trace for trace in traces], interrupted
