"""The stage that encodes the prompts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic

from vcore.stage import Field, Run, Stage, State, T


@dataclass(frozen=True)
class Prompts(Generic[T]):
    """In the family's own type. There is no negative unless the guidance reads one."""

    positive: T
    negative: T | None = None


TEXT: Field[Prompts[Any]] = Field("text")


class EncodeText(Stage):
    """`encode` gets the "prompt" and perhaps the "negative prompt", and returns an encoding of each."""

    name = "text"
    provides = (TEXT,)

    def __init__(self, encode: Callable[[Mapping[str, str], Run], Sequence[Any]], uses: Sequence[str] = ()) -> None:
        super().__init__()
        self._encode, self.uses = encode, uses

    def run(self, state: State, run: Run) -> None:
        texts = {"prompt": run.request.prompt}
        if run.component("guidance").reads_negative:
            texts["negative prompt"] = run.request.negative_prompt
        state[TEXT] = Prompts(*self._encode(texts, run))
