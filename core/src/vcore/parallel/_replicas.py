"""Keeps a pipeline's ranks agreed on what they make, and brings the replicas' videos to the first rank."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from vcore.errors import VcoreError, listing
from vcore.parallel.groups import Group
from vcore.request import Request
from vcore.video import Stream

T = TypeVar("T")


def check_agreement(team: Group, request: Request, plan: Mapping[str, Any]) -> None:
    """Ranks with different requests would make one wrong video of them all."""
    given = {"image": request.image and request.image.tobytes()}
    given["latents"] = None if request.latents is None else request.latents.detach().float().cpu().numpy().tobytes()
    own = {**plan, **{name: data and hashlib.sha256(data).digest() for name, data in given.items()}}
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
            stream = start(turn[across.rank])
            made = list(stream), stream.settings, stream.timings
        arrived = across.collect_on_first(made) if within.first else []
        for number in range(len(turn)):
            chunks, settings, timings = (arrived and arrived[number]) or ([], {}, {})
            yield Stream(iter(chunks), settings, timings, writes=bool(arrived))
