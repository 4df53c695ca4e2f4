"""Gives every name its meaning, and finds the mistakes that show without the arguments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fusec.frontend.language import bare
from fusec.frontend.language.definition import Definition, Parameter, Step
from fusec.frontend.language.functions import BUILT_INS, TYPES
from fusec.frontend.language.guards import EVALUATED_IF
from fusec.frontend.language.ranges import affine_parts, check_axis, check_inferable, spare_axes
from fusec.frontend.language.syntax import (
    Access,
    Binding,
    Call,
    Cast,
    Declaration,
    Def,
    Dots,
    Extent,
    IndexName,
    Literal,
    Name,
    Node,
    Operation,
    Range,
    Scalar,
    SizeName,
    Statement,
    postorder,
)
from fusec.frontend.language.text import Mistake, limit
from fusec.support.wording import counted

# The types that fusec adds to those of Tensor Comprehensions stay free for other uses, as the built-ins do.
_RESERVED = {"min", "max", *TYPES} - {"half", "int", "byte", "bfloat16", "complex64", "complex128"}


def check(defs: Sequence[Def]) -> list[Definition]:
    names = _distinct(defs, "there is already a def named {}")
    return [_Scope(each, names).definition() for each in defs]


def _distinct(named: Iterable[Def | Declaration | Node], complaint: str) -> set[str]:
    names: set[str] = set()
    for each in named:
        if each.name in names:
            raise Mistake(each.at, complaint.format(each.name))
        names.add(each.name)
    return names


def _check_unreserved(named: Declaration | Node) -> None:
    if named.name in _RESERVED:
        raise Mistake(named.at, f"{named.name} is a reserved word; choose another name")


def _parameter(declaration: Declaration) -> Parameter:
    at, name, element, sizes = declaration
    _check_unreserved(declaration)
    if element and element.name not in TYPES:
        raise Mistake(element.at, f"{element.name} is not a type; the types are {', '.join(TYPES)}")
    for size in sizes or ():
        _check_unreserved(size)
        if isinstance(size.number, float):
            raise Mistake(size.at, "a size is a name or a whole number")
    return Parameter(at, name, TYPES[element.name] if element else None, sizes)


def _unconditional(node: Node) -> Sequence[Node]:
    return node.children[:1] if isinstance(node, Operation) and node.name in EVALUATED_IF else node.children


class _Scope:
    """The names of one def, as they stand at one statement after another."""

    def __init__(self, source: Def, defs: set[str]) -> None:
        self.source, self.defs, self.is_bare = source, defs, not source.name
        declarations = source.inputs + source.results
        self.declared = _distinct(declarations, "{} is declared twice")
        self.inputs = {each.name: _parameter(each) for each in source.inputs}
        self.results = {each.name: _parameter(each) for each in source.results}
        self.ranks = {each.name: len(each.sizes) for each in declarations if each.sizes is not None}
        self.sizes = {size.name for each in source.inputs for size in each.sizes or () if size.name}
        self.targets = {statement.target.name for statement in source.statements}
        self.written: dict[str, Step] = {}
        self.unread: set[str] = set()
        self.locals: dict[str, Node] = {}  # the current statement's indices and bindings

    def definition(self) -> Definition:
        at, name, inputs, results, statements = self.source
        if self.is_bare and not statements:
            raise Mistake(0, "the text holds no def and no statement")
        if not self.is_bare and not results:
            raise Mistake(at, f"{name} has no result; name one after ->")
        limit("statements in a def", len(statements), at)
        limit("inputs", len(inputs), at)
        for size in [size for each in inputs + results for size in each.sizes or ()]:
            if size.name in self.declared:
                raise Mistake(size.at, f"{size.name} is both a tensor and a size")
        steps = tuple(map(self._step, statements))
        if self.is_bare:
            kept = (step.target for step in self.written.values() if step.target.name in self.unread)
            self.results = {target.name: Parameter(target.at, target.name) for target in kept}
        for result in self.results.values():
            if result.name not in self.written:
                raise Mistake(result.at, f"no statement writes the result {result.name}")
        for step in steps:
            if step.continues_out and step.target.name not in self.results:
                advice = f"write {step.operator.name}! to start afresh"
                raise Mistake(step.operator.at, f"the temporary {step.target.name} holds nothing yet; {advice}")
        final_steps = frozenset(self.written[result] for result in self.results)
        return Definition(at, name, self.inputs, self.results, steps, final_steps)

    def _step(self, statement: Statement) -> Step:
        self.locals = {}
        for node in bare.new_inputs(statement, self._is_tensor) if self.is_bare else ():
            _check_unreserved(node)
            self.inputs.setdefault(node.name, Parameter(node.at, node.name))
            limit("inputs", len(self.inputs), node.at)
        target, computed = self._target(statement.target, statement.operator)
        ranges: dict[str, Range] = {}
        witnesses: list[Node] = []
        for clause in statement.clauses:
            match clause:
                case Range(name, start, stop):
                    if name.name in ranges:
                        raise Mistake(name.at, f"index {name.name} already has a range")
                    self._index(name)
                    ranges[name.name] = Range(name, self._resolve(start), self._resolve(stop))
                case Binding(name, value):
                    self._bind(name, self._resolve(value))
                case Node():
                    witnesses.append(self._resolve(clause))
        keys = {place: self._resolve(key) for place, key in computed.items()}
        value = self._resolve(statement.value)
        for argument in statement.equivalent.children if statement.equivalent else ():
            if not self._is_tensor(argument.name) or argument.children:
                self._resolve(argument)
        step = self._assemble(target, keys, statement.operator, value, ranges, witnesses)
        result = self.results.get(target.name)
        check_inferable(step, shaped=step.continues_out or bool(result and result.sizes))
        self.unread -= {read.name for read in step.reads}
        self.unread.add(target.name)
        self.written[target.name] = step
        return step

    def _assemble(
        self,
        target: Access,
        keys: dict[str, Node],
        operator: Node,
        value: Node,
        ranges: dict[str, Range],
        witnesses: list[Node],
    ) -> Step:
        used = postorder([*target.children, *keys.values(), value, *witnesses])
        reads = [node for node in used if isinstance(node, Access)]
        limit("operands in a statement", len(reads), target.at)
        if not operator.name.endswith("!") and operator.name != "=" and self._is_tensor(target.name):
            reads.insert(0, target)
        indices: dict[str, int] = {}
        for node in [*used, *(each.name for each in ranges.values())]:
            if isinstance(node, IndexName | Dots | Name):
                indices.setdefault(node.name, node.at)
        if operator.name == "=":
            free = {index.name for index in target.children}
            for node in (node for node in postorder([value]) if isinstance(node, IndexName | Dots)):
                if node.name not in free:
                    advice = "to reduce over it, write +=! or another reduction in place of ="
                    raise Mistake(node.at, f"index {node.name} is not on the left; {advice}")
        bounds = [bound for each in ranges.values() for bound in (each.start, each.stop)]
        affine = affine_parts([*bounds, *(subscript for read in [target, *reads] for subscript in read.children)])
        for bound in bounds:
            if affine.get(bound) != frozenset():
                raise Mistake(bound.at, "a range's bounds are made of whole numbers, sizes and scalar inputs only")
        nodes = tuple(postorder([*bounds, *used, *self.locals.values()]))
        unguarded = frozenset([target, *postorder([*keys.values(), value], _unconditional)])
        return Step(target, keys, operator, value, ranges, indices, nodes, tuple(reads), unguarded, affine)

    def _is_tensor(self, name: str) -> bool:
        return name in self.inputs or name in self.written

    def _target(self, call: Call, operator: Node) -> tuple[Access, dict[str, Node]]:
        """The target, and its computed subscripts by the names of their places. No index can have such a name."""
        _check_unreserved(call)
        if call.name in self.sizes or (call.name in self.inputs and not self.is_bare):
            role = "a size" if call.name in self.sizes else "an input"
            raise Mistake(call.at, f"{call.name} is {role} and cannot be written")
        _distinct(
            [each for each in call.children if isinstance(each, Name | Dots)], "index {} stands twice on the left"
        )
        subscripts: list[Node] = []
        keys: dict[str, Node] = {}
        for number, each in enumerate(call.children):
            if isinstance(each, Name | Dots):
                subscripts.append(self._index(each) if isinstance(each, Name) else each)
            elif operator.name == "=":
                raise Mistake(each.at, "a subscript on the left of = must be a bare index; to scatter, write += or +=!")
            else:
                subscripts.append(IndexName(each.at, f"#{number}"))
                keys[subscripts[-1].name] = each
        return self._access(call, tuple(subscripts)), keys

    def _check_free(self, name: Node, role: str) -> None:
        _check_unreserved(name)
        if name.name in self.sizes or self._is_tensor(name.name) or name.name in self.results:
            held = "size" if name.name in self.sizes else "tensor"
            raise Mistake(name.at, f"{name.name} is a {held} and cannot also be {role}")

    def _index(self, name: Node) -> Node:
        self._check_free(name, "an index")
        if self._is_bound(name.name):
            raise Mistake(name.at, f"{name.name} names an expression and cannot be given a range")
        self.locals.setdefault(name.name, IndexName(name.at, name.name))
        return IndexName(name.at, name.name)

    def _is_bound(self, name: str) -> bool:
        meaning = self.locals.get(name)
        return meaning is not None and not (isinstance(meaning, IndexName) and meaning.name == name)

    def _bind(self, name: Name, value: Node) -> None:
        self._check_free(name, "bound to an expression")
        if name.name in self.locals:
            earlier = "is already bound" if self._is_bound(name.name) else "is already in use as an index"
            raise Mistake(name.at, f"{name.name} {earlier}")
        self.locals[name.name] = value

    def _resolve(self, root: Node) -> Node:
        meanings: dict[Node, Node] = {}
        for node in postorder([root]):
            children = tuple(meanings[child] for child in node.children)
            match node:
                case Name():
                    meanings[node] = self._name(node)
                case Call():
                    meanings[node] = self._call(node, children)
                case Operation():
                    meanings[node] = Operation(node.at, node.name, children)
                case Extent():
                    self._check_readable(node)
                    check_axis(node, self.ranks.get(node.name))
                    meanings[node] = node
                case _:
                    meanings[node] = node
        return meanings[root]

    def _name(self, node: Name) -> Node:
        if self._is_bound(node.name):
            return self.locals[node.name]
        if node.name in self.sizes:
            return SizeName(node.at, node.name)
        if node.name not in self.locals and (self._is_tensor(node.name) or node.name in self.results):
            return self._read(node, ())
        if node.name not in self.locals and node.name.lower() in bare.NOT_FINITE:
            return Literal(node.at, number=float(node.name))
        return self._index(node)

    def _call(self, node: Call, arguments: tuple[Node, ...]) -> Node:
        if self._is_tensor(node.name) or (node.name not in BUILT_INS and node.name not in TYPES):
            return self._read(node, arguments)
        arity = 1 if node.name in TYPES else BUILT_INS[node.name].arity
        if len(arguments) != arity:
            raise Mistake(node.at, f"{node.name} takes {counted(arity, 'argument')}, not {len(arguments)}")
        for argument in arguments:
            if isinstance(argument, Dots):
                raise Mistake(argument.at, "... can only be a subscript")
        return (Cast if node.name in TYPES else Operation)(node.at, node.name, arguments)

    def _check_readable(self, node: Node) -> None:
        if self._is_tensor(node.name):
            return
        if node.name in self.targets or node.name in self.results:
            raise Mistake(node.at, f"{node.name} is read before a statement has written it")
        if node.name in self.defs:
            raise Mistake(node.at, f"{node.name} is a def, and a def cannot be called from a statement")
        raise Mistake(node.at, f"there is no tensor or function named {node.name}")

    def _read(self, node: Node, subscripts: tuple[Node, ...]) -> Node:
        self._check_readable(node)
        access = self._access(node, subscripts)
        return access if subscripts or node.name in self.written else Scalar(node.at, node.name)

    def _access(self, node: Node, subscripts: tuple[Node, ...]) -> Access:
        dots = [each for each in subscripts if isinstance(each, Dots)]
        if len(dots) > 1:
            raise Mistake(dots[1].at, "... can stand only once among a tensor's subscripts")
        access = Access(node.at, node.name, subscripts)
        if node.name in self.ranks:
            spare_axes(access, self.ranks[node.name])
        elif not dots:
            self.ranks[node.name] = len(subscripts)
        return access
