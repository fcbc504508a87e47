"""Walks over values: back to their operands, and on to their users."""

from collections.abc import Callable, Iterable

from vendorfuse.compiler.ir.value import Value


def walk_back(value: Value, passes: Callable[[Value], bool]) -> list[Value]:
    """value, its operand, and so on back, up to and including the first value that does not pass."""
    values = [value]
    while passes(values[-1]):
        values.append(values[-1].operands[0])
    return values


def walk_forward(value: Value, passes: Callable[[Value], bool]) -> list[Value]:
    """value, its only reader, and so on, for as long as there is just one and it passes."""
    values = [value]
    while len(values[-1].users) == 1 and passes(values[-1].users[0]):
        values += values[-1].users
    return values


def narrowed(value: Value) -> Value:
    """An fp32 value in fewer bits, if a cast that a Dynamo node stands for is all that reads it."""
    return walk_forward(value, lambda cast: cast.is_narrowing_cast and bool(cast.fx_nodes))[-1]


def uncast(value: Value) -> Value:
    return source_of(value, lambda v: v.is_exact_cast)


def uncopied(value: Value) -> Value:
    return source_of(value, lambda v: v.is_idle_copy and v.requires_grad == v.operands[0].requires_grad)


def source_of(value: Value, passes: Callable[[Value], bool]) -> Value:
    """The end of the chain, or the nearest value to it that a Dynamo node stands for."""
    return next((earlier for earlier in reversed(walk_back(value, passes)) if earlier.fx_nodes), value)


def subgraph(inputs: Iterable[Value | None], result: Value, since: int = 0) -> set[Value]:
    """The values that compute `result` from `inputs`, with the result, from index `since` on."""
    stop, inside, waiting = set(inputs), set(), [result]
    while waiting:
        value = waiting.pop()
        if value not in stop and value not in inside and value.index >= since:
            inside.add(value)
            waiting += value.operands
    return inside


def downstream(start: Value, among: set[Value]) -> set[Value]:
    """`start`, and those of `among` that are computed from it."""
    found = {start}
    for value in sorted(among, key=lambda value: value.index):
        if found.intersection(value.operands):
            found.add(value)
    return found
