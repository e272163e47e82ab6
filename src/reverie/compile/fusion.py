"""Merges kernels that visit the same points, and drops the stores that nothing reads.

Arithmetic is never contracted or reordered here, so fusing a map changes no bit of its result.
"""

from collections.abc import Iterable
from itertools import pairwise

from reverie.compile.expressions import walk
from reverie.compile.functions import LIBM
from reverie.compile.kernels import Access, Buffer, Draw, Instruction, Kernel, Store, buffers_of

# How many kernels back a new one looks for a partner.
REACH = 40
MOST_NODES = 250
# A product's epilogue is written out for each vector of its tile.
MOST_EPILOGUE_NODES = 18
# Kernels this small cost more to call and compile than to run, so even unrelated ones are merged.
SMALL = 32


def fuse(instructions: list[Instruction], results: Iterable[Buffer]) -> list[Instruction]:
    results = list(results)
    fused: list[Instruction] = []
    for instruction in _without_dead_stores(instructions, results):
        partner = _partner_of(instruction, fused) if isinstance(instruction, Kernel) else None
        if isinstance(instruction, Kernel) and partner is not None:
            _merge(partner, instruction)
        else:
            fused.append(instruction)
    fused = _without_dead_stores(fused, results)
    for instruction in fused:
        if isinstance(instruction, Kernel):
            instruction.survey()
    return fused


def _partner_of(kernel: Kernel, earlier: list[Instruction]) -> Kernel | None:
    """The kernel may move up as far as the last one that it depends on."""
    unrelated = None
    reads, writes = kernel.reads.keys(), kernel.writes.keys()
    for other in earlier[: -REACH - 1 : -1]:
        if isinstance(other, Draw) and other.out.buffer not in reads:
            continue
        if not isinstance(other, Kernel):
            break
        is_apart = reads.isdisjoint(other.writes) and writes.isdisjoint(other.reads)
        clashes = [] if is_apart and writes.isdisjoint(other.writes) else _clashes(other, kernel)
        if clashes:
            is_pointwise = all(first == second and first.is_plain for first, second in clashes)
            return other if is_pointwise and _fits(other, kernel) else unrelated
        if kernel.size <= SMALL and other.cuts == kernel.cuts and _fits(other, kernel):
            unrelated = other
    return unrelated


def _clashes(first: Kernel, second: Kernel) -> list[tuple[Access, Access]]:
    """The pairs of accesses whose order matters."""
    pairs = []
    for buffer, stores in first.writes.items():
        later = [*second.reads.get(buffer, ()), *(store.access for store in second.writes.get(buffer, ()))]
        pairs += [(store.access, access) for store in stores for access in later]
    for buffer, stores in second.writes.items():
        pairs += [(access, store.access) for store in stores for access in first.reads.get(buffer, ())]
    return [(one, other) for one, other in pairs if one.overlaps(other)]


def _fits(first: Kernel, second: Kernel) -> bool:
    if first.size != second.size or second.product is not None:
        return False
    nodes = len(first.nodes) + len(second.nodes)
    if first.product is not None:
        is_light = nodes <= MOST_EPILOGUE_NODES and not any(node.op in LIBM for node in second.nodes)
        return is_light and _is_map(second) and not second.folded and second.cuts <= first.cuts
    if first.folded and second.folded and first.folded != second.folded:
        return False
    # A scan or a scatter may not be vectorised, and must not slow down what could be.
    if first.size > SMALL and not (_is_map(first) and _is_map(second)):
        return False
    # A scatter's points keep their order, which a fold's loops need not.
    if (first.folded or second.folded) and any(store.index for store in first.stores + second.stores):
        return False
    cuts = sorted(first.cuts | second.cuts)
    return nodes <= MOST_NODES and all(outer % inner == 0 for inner, outer in pairwise(cuts))


def _is_map(kernel: Kernel) -> bool:
    return not any(store.is_scan or store.index for store in kernel.stores)


def _merge(first: Kernel, second: Kernel) -> None:
    """A load of what the first kernel stores becomes the value itself."""
    stored = {store.access: store.value for store in first.stores if store.access.is_plain}
    for node in second.nodes:
        if node.op == "load":
            if node.detail in stored:
                node.op, node.args, node.detail = "same", (stored[node.detail],), None
            else:
                first.reads.setdefault(node.detail.buffer, []).append(node.detail)
    for store in second.stores:
        neighbours = first.writes.setdefault(store.access.buffer, [])
        overwritten = next((each for each in neighbours if each.access == store.access), None)
        if overwritten is not None:
            overwritten.value = store.value
        else:
            neighbours.append(store)
            first.stores.append(store)
    first.nodes += second.nodes
    first.cuts |= second.cuts
    first.folded = first.folded or second.folded


def _without_dead_stores(instructions: list[Instruction], results: list[Buffer]) -> list[Instruction]:
    writers: dict[Buffer, list[tuple[Kernel, Store]]] = {}
    waiting = list(results)
    for instruction in instructions:
        if isinstance(instruction, Kernel):
            for store in instruction.stores:
                writers.setdefault(store.access.buffer, []).append((instruction, store))
        else:
            waiting += buffers_of(instruction)
    waiting += [buffer for buffer in writers if buffer.owner is not None]
    needed: set[Buffer] = set()
    while waiting:
        buffer = waiting.pop()
        if buffer in needed:
            continue
        needed.add(buffer)
        for kernel, store in writers.get(buffer, ()):
            nodes = kernel.nodes if len(kernel.stores) == 1 else walk(store.roots)
            waiting += [node.detail.buffer for node in nodes if node.op == "load"]
            waiting += [factor.buffer for factor in kernel.factors]
    kept = []
    for instruction in instructions:
        if isinstance(instruction, Kernel):
            instruction.stores = [store for store in instruction.stores if store.access.buffer in needed]
            if not instruction.stores:
                continue
        kept.append(instruction)
    return kept
