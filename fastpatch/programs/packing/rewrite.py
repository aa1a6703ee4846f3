"""Makes the packed form of a program: it takes and gives padded tensors, and between them works on [1, tokens, ...].

Its parameters are the call's PackedTokens, the two tensors of its Texts, and then those of the padded program. The
trace's guards on sizes are tested on the padded sizes, so it stands for the branch that the layer's Python would take.
Those on memory are tested on the packed tensors, which the kernels get.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from fastpatch.ops.attention.text_attention import text_attention
from fastpatch.programs.backward.rewrite import lowered
from fastpatch.programs.packing.shapes import BATCH, LENGTH, MixesTokens, TokenShapes, blank, is_of_cache, sized
from fastpatch.programs.symbolic.functions import SymbolicProgram, function_of, program_of
from fastpatch.programs.symbolic.lines import VARIABLE, Kind, Line, needed, with_names
from fastpatch.programs.symbolic.source import Source


def _with_signature(source: Source, parameters: Sequence[str], result: str) -> Source:
    other = copy.copy(source)
    other.parameters, other.result = list(parameters), result
    return other


def _is_on_sizes(line: Line, found: TokenShapes) -> bool:
    """Whether it is a guard that follows from the shapes that the layer's own code has seen."""
    is_plain = all(name[0] == "s" and name not in found.of_memory for name in line.read)
    return line.kind is Kind.GUARDS and is_plain and line not in found.inside_parts


def _size_check(source: Source, found: TokenShapes, inputs: Sequence[str]) -> Callable[..., bool]:
    """A function of those padded inputs. It raises, or gives False, unless the trace holds for their sizes."""
    lines = [line for line in source.lines if line.kind is Kind.DERIVES or _is_on_sizes(line, found)]
    tensors = sorted({name for line in needed(lines, "", checks=True) for name in line.read if name[0] == "t"})
    test_guards = function_of(_with_signature(source, tensors, "True"), lines)
    shapes, input_shapes = ([found.shapes[name] for name in names] for names in (tensors, inputs))

    def has_traced_sizes(*given: Tensor) -> bool:
        sizes = given[0].shape[:2]
        is_alike = [x.shape for x in given] == [sized(shape, *sizes) for shape in input_shapes]
        return is_alike and test_guards(*(blank(sized(shape, *sizes)) for shape in shapes))

    return has_traced_sizes


def _packed_lines(source: Source, lines: Sequence[Line], found: TokenShapes, texts: str) -> Iterator[Line]:
    gone = set(found.of_mask)  # and then the sizes that follow from what is gone
    for line in lines:
        first = next(iter(line.assigned), "")
        if call := found.attentions.get(first):
            seed, scale, _, dropped_levels = call.args[5:9]
            arguments = ", ".join(
                [*line.read[1:4], texts, seed.name if seed else "None", repr(scale), repr(dropped_levels)]
            )
            op, kernel = source.constant(text_attention, "text_attention"), source.variable("k")
            yield Line(Kind.DERIVES, kernel, f"{op}.choose({arguments})")
            yield Line(Kind.LAUNCHES, f"({first}, _)", f"{kernel}({arguments})")
            gone.add(line.assigned[1])
        elif line.kind.reads_only_layouts and not gone.isdisjoint(line.read):
            gone.update(line.assigned)
        elif first in found.updates or is_of_cache(line):
            yield from _cache_lines(line)
        elif not _is_on_sizes(line, found):
            yield line


def _cache_lines(line: Line) -> Iterator[Line]:
    """The cache gets padded keys and values, and the program goes on with the packed ones."""
    keys, values = (name for name in line.read if name[0] == "t")
    if is_of_cache(line):
        padded = {name: f"tokens.unpack_heads({name})" for name in (keys, values)}
        yield replace(line, targets="", expression=with_names(line.expression, padded))
    if line.targets:
        yield Line(Kind.VIEWS, line.targets, f"{keys}, {values}")


def packed_program(source: Source, lines: Sequence[Line], found: TokenShapes, input_count: int) -> SymbolicProgram:
    """`lines` are those of the padded program, whose first parameters are that many inputs."""
    returned = VARIABLE.findall(source.result)
    if not found.attentions or any(found.shapes.get(name, ())[:2] != (BATCH, LENGTH) for name in returned):
        raise MixesTokens("has no attention on our kernel, or returns more than its tokens")
    texts = source.variable(), source.variable()
    result = with_names(source.result, {name: f"tokens.unpack({name})" for name in returned})
    body = needed(list(_packed_lines(source, lines, found, ", ".join(texts))), result, checks=True)
    read = {name for line in needed(source.lines, source.result, checks=True) for name in line.read}
    inputs = [name for name in source.parameters[:input_count] if name in read or name == source.parameters[0]]
    padded = {name: source.variable() for name in inputs if name in found.of_tokens}
    check = source.constant(_size_check(source, found, inputs), "has_traced_sizes")
    opening = [Line(Kind.GUARDS, "", with_names(f"{check}({', '.join(inputs)})", padded))]
    opening += [Line(Kind.COMPUTES, name, f"tokens.pack({given})") for name, given in padded.items()]
    parameters = ["tokens", *texts, *(padded.get(name, name) for name in source.parameters)]
    known = {*parameters, *(name for line in (*opening, *body) for name in line.assigned)} - found.of_mask
    if not known.issuperset(name for line in body for name in line.read):
        raise MixesTokens("computes with its mask")
    packed = _with_signature(source, parameters, result)
    return program_of(packed, lowered(packed, [*opening, *body]))
