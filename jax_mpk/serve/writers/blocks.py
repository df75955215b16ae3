"""A reply as a run of blocks, which Responses calls output items and Messages calls content blocks."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from jax_mpk.generation.output.replies import CallDelta, whole_calls

from ..choices import Choice, Delta
from ..protocols import GenerationBody
from .base import Writer, new_id

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    id: str
    name: str = ""  # of a call's function
    fragments: list[str] = field(default_factory=list)  # of the text, or of a call's arguments
    sent: int | None = None  # how many of them have been streamed, once it has opened

    @property
    def text(self) -> str:
        return "".join(self.fragments)

    @property
    def is_broken(self) -> bool:
        """A call that broke off. Its text follows in another block, and a whole reply leaves it out."""
        return self.kind == "call" and not whole_calls([CallDelta(0, self.name, self.text)])


class BlockWriter(Writer):
    """In a stream each block opens, grows and closes before the next."""

    id_prefixes: ClassVar[dict[Kind, str]]

    def __init__(self, body: GenerationBody, choice: Choice) -> None:
        super().__init__(body, [choice])
        self._blocks: list[Block] = []
        self._calls: dict[int, Block] = {}
        self._closed = 0

    def gather(self) -> None:
        for reasoning, text, calls, _ in self._read():
            if reasoning:
                self._latest("reasoning").fragments.append(reasoning)
            if text:
                self._latest("text").fragments.append(text)
            for index, name, arguments in calls:
                if name is not None:
                    self._calls[index] = self._begin("call", name)
                self._calls[index].fragments.append(arguments)
        # An agent takes a reply without an answer for one that is unfinished, and asks again.
        if self.choices[0].finish_reason == "stop" and not any(each.kind == "text" for each in self._blocks):
            self._begin("text")

    def news(self) -> str:
        self.gather()
        events = ""
        for block in self._blocks[self._closed :]:
            if block.sent is None:
                events += self._opened(block)
            if text := "".join(block.fragments[block.sent :]):
                events += self._grown(block, text)
            block.sent = len(block.fragments)
            if block is not self._blocks[-1] or self.choices[0].finish_reason:
                events += self._finished(block)
                self._closed += 1
        return events

    def _read(self) -> list[Delta]:
        return [self.choices[0].read()]

    @abstractmethod
    def _opened(self, block: Block) -> str: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> str: ...

    @abstractmethod
    def _finished(self, block: Block) -> str: ...

    def _latest(self, kind: Kind) -> Block:
        return self._blocks[-1] if self._blocks and self._blocks[-1].kind == kind else self._begin(kind)

    def _begin(self, kind: Kind, name: str = "") -> Block:
        self._blocks.append(Block(kind, len(self._blocks), new_id(self.id_prefixes[kind]), name))
        return self._blocks[-1]


def event(kind: str, fields: str) -> str:
    """`fields` is as json_fields gives them. Some clients read the first line's kind, some the data's."""
    return f'event: {kind}\ndata: {{"type":"{kind}"{fields}}}\n\n'
