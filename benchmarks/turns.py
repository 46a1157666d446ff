"""Times rivals in one run, in shuffled turns, so that drift hits them all alike."""

import gc
import random
import statistics
import time


def medians(rivals, rounds, before=lambda name: None):
    return {k: statistics.median(v) for k, v in _times(rivals, rounds, before).items()}


def medians_and_bests(rivals, rounds, before=lambda name: None):
    """Fresh pages can cost a virtual machine five times as much in one turn as in the next."""
    found = _times(rivals, rounds, before)
    return {k: (statistics.median(v), min(v)) for k, v in found.items()}


def _times(rivals, rounds, before):
    """Maps each name to its times, after one round to warm up."""
    times = {name: [] for name in rivals}
    order, shuffler = list(rivals), random.Random(0)
    for _ in range(rounds + 1):
        shuffler.shuffle(order)
        for name in order:
            before(name)
            gc.collect()
            start = time.perf_counter()
            rivals[name]()
            times[name].append(time.perf_counter() - start)
    return {name: taken[1:] for name, taken in times.items()}
