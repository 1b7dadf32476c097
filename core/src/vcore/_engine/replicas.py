"""Keeps a pipeline's ranks agreed on what they make, and brings the replicas' videos to the first rank."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from vcore.errors import VcoreError, listing
from vcore.parallel.groups import Group
from vcore.video import Stream

T = TypeVar("T")


def check_agreement(team: Group, own: Mapping[str, Any]) -> None:
    """Ranks with different requests would make one wrong video of them all."""
    plans = team.collect({name: value for name, value in own.items() if name not in ("device", "model")})
    if names := sorted({name for plan in plans for name in (*plan, *plans[0]) if plan.get(name) != plans[0].get(name)}):
        raise VcoreError(
            f"the ranks make one video together, but differ in {listing(names)}. "
            "For a pipeline of each rank's own, load with num_gpus=1"
        )


def in_turns(items: Sequence[T], start: Callable[[T], Stream], across: Group, within: Group) -> Iterator[Stream]:
    """Each replica makes one video of a round. Only the very first rank's streams hold frames."""
    for first in range(0, len(items), across.size):
        turn, made = items[first : first + across.size], None
        if across.rank < len(turn):
            with (stream := start(turn[across.rank]))._keeping():
                made = list(stream), stream.settings, stream.timings, stream.outputs
        arrived = across.collect_on_first(made) if within.first else []
        for number in range(len(turn)):
            chunks, settings, timings, outputs = (arrived and arrived[number]) or ([], {}, {}, {})
            yield Stream(iter(chunks), settings, timings, bool(arrived), outputs)


def replicas_for(videos: int, ranks: int) -> int:
    """The most replicas that all have a video to make. They exchange nothing, so nothing is faster."""
    return max(count for count in range(1, max(min(videos, ranks), 1) + 1) if ranks % count == 0)
