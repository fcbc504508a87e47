"""Lay a change out for the page: a call a row, before and after side by side, and like layers drawn once."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vendorfuse.compiler.report.dump.change import Change, Picture

SMALLEST_LAYER = 6  # rows; a numbered module with fewer is drawn with its neighbours


@dataclass(frozen=True)
class Box:
    row: int
    name: str
    node: dict[str, Any]  # as a Picture has it
    inputs: list[str]  # the graph's inputs that it reads, which have no box


@dataclass(frozen=True)
class Edge:
    """From one row to another. A value from outside the section starts at -1, and one that leaves ends past it."""

    start: int
    end: int
    lane: int | None  # beside the boxes; None if it runs straight to the next box


@dataclass(frozen=True)
class Side:
    boxes: list[Box]
    edges: list[Edge]
    lanes: int


@dataclass(frozen=True)
class Section:
    rows: int
    before: Side
    after: Side
    layers: list[str] = field(default_factory=list)  # all that look like this; none outside the layers

    @property
    def title(self) -> str:
        """Such as "layers.1-4, 6"."""
        titles = []
        for stem, layers in itertools.groupby(self.layers, lambda layer: layer.rstrip("0123456789")):
            numbers = enumerate(int(layer.removeprefix(stem)) for layer in layers)
            runs = [[n for _, n in run] for _, run in itertools.groupby(numbers, lambda pair: pair[1] - pair[0])]
            titles.append(stem + ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs))
        return "; ".join(titles)


def sections(change: Change) -> list[Section]:
    found: dict[Any, Section] = {}
    for index, (layer, names) in enumerate(_runs(change)):
        section = Section(len(names), _side(change.before, names), _side(change.after, names))
        look = _look(section, layer) if layer else index
        found.setdefault(look, section).layers.extend([layer] if layer else [])
    return list(found.values())


def _runs(change: Change) -> list[tuple[str, list[str]]]:
    """The calls of both graphs in one order, cut into layers and the stretches between them."""
    before, after = change.before.graph, change.after.graph
    ahead_of: dict[str, list[str]] = {}
    waiting: list[str] = []
    for name in after:
        if name in before:
            ahead_of[name], waiting = waiting, []
        else:
            waiting.append(name)

    runs: list[tuple[str, list[str]]] = []
    calls = (name for name, op in before.nodes(data="op") if op != "input")
    for layer, group in itertools.groupby(calls, lambda name: _layer(before.nodes[name]["module"])):
        names = [name for call in group for name in (*ahead_of.get(call, ()), call)]
        layer = layer if len(names) >= SMALLEST_LAYER else ""
        if runs and not layer and not runs[-1][0]:
            runs[-1][1].extend(names)
        else:
            runs.append((layer, names))
    return runs


def _layer(module: str) -> str:
    """The path up to its first number."""
    found = re.match(r"(?:.*?\.)??[0-9]+(?=\.|$)", module)
    return found[0] if found else ""


def _side(picture: Picture, names: Sequence[str]) -> Side:
    graph = picture.graph
    rows = {name: row for row, name in enumerate(names) if name in graph}
    boxes = [
        Box(row, name, graph.nodes[name], [n for n in graph.predecessors(name) if graph.nodes[n]["op"] == "input"])
        for name, row in rows.items()
    ]
    outside = [
        n for name in rows for n in graph.predecessors(name) if n not in rows and graph.nodes[n]["op"] != "input"
    ]
    following = dict(itertools.pairwise(rows.values()))
    edges: list[Edge] = []
    spans: list[tuple[int, list[int]]] = []
    for name in dict.fromkeys([*outside, *rows]):
        start = rows.get(name, -1)
        ends = {rows.get(reader, len(names)) for reader in graph.successors(name) if reader in rows or name in rows}
        if following.get(start) in ends:
            edges.append(Edge(start, following[start], None))
        if far := sorted(ends - {following.get(start)}):
            spans.append((start, far))

    # A value has one lane for all its readers. Short spans come first, so that they lie nearest the boxes.
    lanes: list[list[tuple[int, int]]] = []
    for start, far in sorted(spans, key=lambda span: span[1][-1] - span[0]):
        free = (i for i, taken in enumerate(lanes) if all(b <= start or far[-1] <= a for a, b in taken))
        lane = next(free, len(lanes))
        if lane == len(lanes):
            lanes.append([])
        lanes[lane].append((start, far[-1]))
        edges += [Edge(start, end, lane) for end in far]
    return Side(boxes, edges, len(lanes))


def _look(section: Section, layer: str) -> Any:
    """Equal for layers that differ only in their numbers, and in which of their results later layers read."""
    return tuple(
        (
            tuple((box.row, box.node["op"], box.node["result"], box.node.get("region")) for box in side.boxes),
            frozenset((edge.start, edge.end) for edge in side.edges if edge.end < section.rows),
        )
        for side in (section.before, section.after)
    ), layer.rstrip("0123456789")
