"""Works out the types in a rule, refuses those that disagree, and turns `Txn.Start` into a position."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from elements.expressions import (
    Call,
    Constant,
    Expression,
    MakeFact,
    MakeList,
    NodeConstant,
    Operation,
    Variable,
    written,
)
from elements.operators import INTERVALS, ORDERINGS
from elements.shapes import ANY, BUILT_IN, Shape, list_of, may_agree
from elements.values import ID
from overlog.errors import RuleError
from overlog.schema import Schema, no_such_field
from overlog.syntax import (
    Aggregated,
    Atom,
    Bind,
    Clause,
    Field,
    Fold,
    Item,
    Loop,
    MakeRecord,
    Term,
    all_terms,
    rewrite,
    rewrite_term,
)

_CONSTANTS = {bool: "boolean", int: "integer", float: "float", ID: "id", str: "string", bytes: "bytes"}
_TESTS = frozenset({"==", "!=", "!", "&&", "||", *ORDERINGS, *INTERVALS})
_COMPARISONS = frozenset({"==", "!=", *ORDERINGS})
_ARITHMETIC = frozenset("+-*/%")
_NUMBERS = frozenset({"boolean", "integer", "float", "id", "number"})
_GIVE = {
    **dict.fromkeys(("f_now", "f_systemTime"), "float"),
    **dict.fromkeys(("f_rand", "f_bits", "f_size", "f_strfind"), "integer"),
    **dict.fromkeys(("f_sha1", "f_hash", "f_toid"), "id"),
    **dict.fromkeys(("f_coinFlip", "f_member"), "boolean"),
    **dict.fromkeys(("f_tostr", "f_name", "f_type"), "string"),
    **dict.fromkeys(("f_append", "f_cons", "f_range", "f_flatten", "f_fields", "f_union"), "list"),
    "f_tuple": "tuple",
}


def _detail(shape: Shape) -> int:
    """How much a type says, so that a variable keeps the one that says most."""
    if shape.item:
        return 1 + _detail(shape.item)
    return 2 if shape.fields or shape.members else int(shape is not ANY)


def _common(shapes: Sequence[Shape]) -> Shape:
    return shapes[0] if shapes and all(shape.name == shapes[0].name for shape in shapes) else ANY


def _are_alike(one: Shape, other: Shape) -> bool:
    return {one.base, other.base} <= _NUMBERS or may_agree(one, other)


def _is_null(part: Expression) -> bool:
    return isinstance(part, Constant) and part.value is None


class _Scope:
    """The types of the variables of a rule, or of an aggregate in its body."""

    def __init__(self, clause: Clause, schema: Schema, outer: dict[str, Shape]) -> None:
        self._clause, self._schema = clause, schema
        self._variables = dict(outer)
        atoms = [term for term in all_terms(clause.body) if isinstance(term, Atom) and self._declared(term)]
        self._typed = {part.name for atom in atoms for part, _, _ in self._demands(atom) if isinstance(part, Variable)}

    def _declared(self, thing: Atom | Expression) -> Shape | None:
        if isinstance(thing, MakeRecord):
            return thing.shape
        if not isinstance(thing, Atom | MakeFact):
            return None
        shape = self._schema.tuple_shape(thing.name, self._clause.tokens[0].position.file)
        count = len(thing.fields if isinstance(thing, Atom) else thing.parts)
        return shape if shape and len(shape.fields) == count else None

    def _type(self, part: Expression) -> Shape:
        match part:
            case Variable():
                return self._variables.get(part.name, ANY)
            case Constant():
                return BUILT_IN[_CONSTANTS.get(type(part.value), "any")]
            case NodeConstant():
                return BUILT_IN["id" if part.name == "NODEID" else "string"]
            case MakeFact():
                return self._declared(part) or BUILT_IN["tuple"]
            case MakeList():
                item = _common([self._type(each) for each in part.parts])
                return self._declared(part) or list_of(item if item.fields else ANY)
            case Field():
                return self._type(part.parts[0]).fields.get(part.name, ANY)
            case Aggregated():
                return self._aggregate_type(part.kind, part.parts[0])
            case Operation():
                return self._operation_type(part)
            case Call():
                return self._call_type(part)
        return ANY

    def _aggregate_type(self, kind: str, argument: Expression) -> Shape:
        if kind in ("min", "max", "choose"):
            return self._type(argument)
        if kind in ("list", "set"):
            return list_of(self._type(argument))
        return BUILT_IN["integer" if kind.startswith("count") else "number"]

    def _operation_type(self, part: Operation) -> Shape:
        if part.operator in _TESTS:
            return BUILT_IN["boolean"]
        if part.operator == "?:":
            return _common([self._type(each) for each in part.parts[1:] if not _is_null(each)])
        if part.operator == "index":
            whole, place = self._type(part.parts[0]), part.parts[1]
            fields = dict(enumerate(whole.fields.values()))
            return whole.item or (fields.get(place.value, ANY) if isinstance(place, Constant) else ANY)
        if part.operator == "+":
            bases = {self._type(each).base for each in part.parts} - {"any"}
            if not bases or bases & {"string", "bytes"}:
                return BUILT_IN[min(bases, default="any")]
        return BUILT_IN["number"]

    def _call_type(self, call: Call) -> Shape:
        name = call.function.name
        if name in ("f_min", "f_max") and len(call.parts) > 1:
            return _common([self._type(each) for each in call.parts])
        if name in ("f_car", "f_min", "f_max"):
            return self._type(call.parts[0]).item or ANY
        if name in ("f_cdr", "f_slice", "f_without") and (whole := self._type(call.parts[0])).item:
            return whole
        if name in ("f_concat", "f_union") and (whole := _common([self._type(each) for each in call.parts])).item:
            return whole
        return BUILT_IN[_GIVE.get(name, "any")]

    def _places(self, part: Expression, shape: Shape, where: str) -> Iterator[tuple[Expression, Shape, str]]:
        """The expression and its items, each with the type that its place asks for."""
        if shape is not ANY:
            yield part, shape, where
        if isinstance(part, Operation) and part.operator == "?:":
            for each in part.parts[1:]:
                yield from self._places(each, shape, where)
        elif type(part) is MakeList and shape.item:
            for each in part.parts:
                yield from self._places(each, shape.item, f"an item of {where}")
        elif type(part) is MakeList and len(shape.fields) == len(part.parts):
            yield from self._field_places(part.parts, shape)

    def _field_places(self, parts: Sequence[Expression], whole: Shape) -> Iterator[tuple[Expression, Shape, str]]:
        for part, (name, shape) in zip(parts, whole.fields.items(), strict=True):
            if shape is not ANY:
                yield from self._places(part, shape, f"{whole}.{name}")

    def _demands(self, term: Term) -> Iterator[tuple[Expression, Shape, str]]:
        if isinstance(term, Atom) and (whole := self._declared(term)):
            yield from self._field_places(term.fields, whole)
        elif isinstance(term, Bind):
            yield from self._places(term.pattern, self._type(term.value), "its value")
        elif isinstance(term, Loop):
            yield from self._places(term.pattern, self._type(term.items).item or ANY, "an item of its list")
        elif isinstance(term, Fold):
            shape = self._within(term)._aggregate_type(term.kind, term.argument)
            yield from self._places(term.pattern, shape, f"its {term.kind}")
        for expression in (term.pattern,) if isinstance(term, Fold) else term.expressions:
            for part in expression.walk():
                if isinstance(part, MakeRecord | MakeFact) and (whole := self._declared(part)):
                    yield from self._field_places(part.parts, whole)

    def _within(self, fold: Fold) -> "_Scope":
        scope = _Scope(self._clause, self._schema, self._variables)
        scope.learn(fold.body)
        return scope

    def learn(self, terms: Sequence[Term]) -> None:
        """A binding may come before the term that says what its value is, so repeat while that helps."""
        bindings = [term for term in terms if isinstance(term, Bind | Loop | Fold)]
        for turn in range(len(bindings) + 1):
            has_learnt = False
            for term in bindings if turn else terms:
                for part, shape, _ in self._demands(term):
                    if isinstance(part, Variable) and _detail(shape) > _detail(self._type(part)):
                        self._variables[part.name], has_learnt = shape, True
            if not has_learnt:
                return

    def _expect(self, part: Expression, shape: Shape, where: str) -> None:
        problem = shape.misfit(part.value) if isinstance(part, Constant) else None
        if problem and shape.members:
            raise self._error(part, problem)
        if type(part) is MakeList and shape.base == "list" and len(shape.fields) not in (0, len(part.parts)):
            raise self._error(part, f"{part} has {len(part.parts)} items, but {shape} has {len(shape.fields)} fields")
        if isinstance(part, MakeFact) and shape.base == "tuple" and shape.fields and self._type(part) is not shape:
            raise self._error(part, f"{where} must be a {shape}({', '.join(shape.fields)}), and this tuple is not")
        if problem or not may_agree(self._type(part), shape):
            raise self._error(part, f"{part} is of type {self._type(part)}, but {where} is of type {shape}")

    def _error(self, part: Expression, message: str, hint: str | None = None) -> RuleError:
        words = [str(part), str(part).strip('"').partition("(")[0].rpartition("::")[2], *map(written, part.variables())]
        texts = {token.text for token in self._clause.tokens}
        return self._clause.error(next((word for word in words if word in texts), ""), message, hint)

    def _check_member(self, one: Expression, other: Expression) -> None:
        if isinstance(one, Constant) and isinstance(one.value, str) and (shape := self._type(other)).members:
            self._expect(one, shape, str(other))

    def _is_declared(self, part: Expression) -> bool:
        """Whether a declaration gives its type. Without one, it is legal to compare unlike values."""
        return isinstance(part, Item | MakeRecord) or (isinstance(part, Variable) and part.name in self._typed)

    def _check_operands(self, operation: Operation) -> None:
        """Such a test would have the same outcome for ever, and such a sum would always fail."""
        declared = [part for part in operation.parts if self._is_declared(part)]
        for part in declared:
            shape = self._type(part)
            if operation.operator in INTERVALS and shape.base == "string":
                message = f"{part} is of type {shape}, and `in` tests a range of numbers"
                raise self._error(part, message, f"To test for one of several, write f_member([A, B], {part}).")
            if operation.operator in _COMPARISONS:
                other = operation.parts[part is operation.parts[0]]
                if not _are_alike(shape, self._type(other)):
                    message = f"{part} is of type {shape}, but is compared with {other} of type {self._type(other)}"
                    raise self._error(part, message)
            elif operation.operator in _ARITHMETIC and shape.fields:
                hint = f"Take one of its fields: {', '.join(shape.fields)}."
                raise self._error(part, f"{part} is of type {shape}, and {operation.operator} needs a number", hint)

    def _lower(self, part: Expression) -> Expression:
        if isinstance(part, Operation):
            self._check_operands(part)
        if isinstance(part, Operation) and part.operator in ("==", "!="):
            self._check_member(*part.parts)
            self._check_member(*part.parts[::-1])
        elif isinstance(part, Call) and part.function.name == "f_member" and isinstance(part.parts[0], MakeList):
            for item in part.parts[0].parts:
                self._check_member(item, part.parts[1])
        if not isinstance(part, Field):
            return part
        shape = self._record_of(part)
        if part.name not in shape.fields:
            raise no_such_field(shape, part.name, part.position)
        return Item((part.parts[0], Constant(list(shape.fields).index(part.name))), "index", part.name)

    def _record_of(self, access: Field) -> Shape:
        whole = access.parts[0]
        shape = self._type(whole)
        if shape.fields:
            return shape
        if shape.item or shape.base not in ("any", "list", "tuple"):
            raise RuleError(access.position, f"{whole} is of type {shape}, which has no field {access.name}")
        found = [each for each in self._schema.records(access.position.file) if access.name in each.fields]
        if len(found) == 1 and shape.base != "tuple":
            return found[0]
        hint = f"Give a type to the field that it comes from, or match it: name{{{access.name}}} := {whole}."
        if len(found) > 1:
            choices = " or ".join(map(str, found))
            raise RuleError(access.position, f"{access} is ambiguous: {whole} could be {choices}", hint)
        raise RuleError(access.position, f"nothing says which record {whole} is, to find its field {access.name}", hint)

    def lowered(self, term: Term) -> Term:
        for part, shape, where in self._demands(term):
            # A binding of what is bound already compares, and all numbers compare, booleans too.
            if not (
                isinstance(term, Bind) and part is term.pattern and {shape.base, self._type(part).base} <= _NUMBERS
            ):
                self._expect(part, shape, where)
        if not isinstance(term, Fold):
            return rewrite_term(term, self._lower)
        scope = self._within(term)
        body, argument = tuple(map(scope.lowered, term.body)), rewrite(term.argument, scope._lower)
        return replace(term, pattern=rewrite(term.pattern, self._lower), argument=argument, body=body)


def typed(clause: Clause, schema: Schema) -> Clause:
    heads = [head for head, _ in clause.heads]
    if not (schema.tuples or schema.types):
        parts = (part for term in (*heads, *all_terms(clause.body)) for part in term.expressions)
        if not any(isinstance(each, Field) for part in parts for each in part.walk()):
            return clause
    scope = _Scope(clause, schema, {})
    scope.learn((*clause.body, *heads))
    body = tuple(map(scope.lowered, clause.body))
    return replace(clause, body=body).with_heads(
        [(cast(Atom, scope.lowered(head)), delete) for head, delete in clause.heads]
    )
