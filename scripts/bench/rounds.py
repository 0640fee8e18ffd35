"""Measuring entries in interleaved rounds, each beside its peer."""

import statistics
import sys
from collections.abc import Callable, Mapping
from typing import Any


def compare_with_peers(
    measure: Callable[[str], tuple[float, int]],
    units: Mapping[str, str],
    peers: Mapping[str, str],
    rounds: int,
) -> dict[str, dict[str, Any]]:
    """Print and return the median rate and the peak memory of each entry of `units`."""
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in units}
    for turn in range(rounds):
        for name, pairs in runs.items():
            pairs.append(measure(name))
            print(f"round {turn + 1}: {name} {pairs[-1][0]:,.1f}", file=sys.stderr, flush=True)
    table: dict[str, dict[str, Any]] = {}
    for name, pairs in runs.items():
        rates, memories = zip(*pairs, strict=True)
        table[name] = {"rate": statistics.median(rates), "unit": units[name], "runs": rates}
        table[name]["peak_memory_bytes"] = max(memories)
    print("| | rate | spread | × its peer | peak MiB | × its peer |\n|---|---|---|---|---|---|")
    for name, row in table.items():
        ratios, peer = ["", ""], table.get(peers.get(name, ""))
        if peer:
            row["over_peer"] = row["rate"] / peer["rate"]
            ratios = [f"{row[key] / peer[key]:.2f}" for key in ("rate", "peak_memory_bytes")]
        spread, memory = f"{min(row['runs']):,.1f}–{max(row['runs']):,.1f}", row["peak_memory_bytes"] / 2**20
        rate = f"{row['rate']:,.1f} {row['unit']}"
        print(f"| {name} | {rate} | {spread} | {ratios[0]} | {memory:,.0f} | {ratios[1]} |")
    return table
