"""The body of one generated function. Dead statements are dropped, short ones merged, and variable names reused."""

import ast
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from convcheck.codegen.spelling import Names, identifier, remark

# Placeholders start with a letter that never appears in a sanitized name or a literal.
_PLACEHOLDER = re.compile(r"ᐅ\d+")
# The result of a layer, other than a normalization, means something else than its input did.
_LAYER_CALL = re.compile(r"self\.(?![\w.]*(norm|bn))[\w.]+\(")
_LONGEST_MERGED = 72
_GENERIC_NAMES = ("x", "y", "z", "h", "t", "u", "v", "w")


class Variables:
    """Placeholders for the variables of a module. They get their real names once their lifetimes are known."""

    def __init__(self) -> None:
        self.hints: dict[str, str] = {}
        """The preferred name for each placeholder, or "" if there is none."""
        self.sizes: set[str] = set()
        """The placeholders that hold a size, not a tensor."""

    def new(self, hint: str = "") -> str:
        variable = f"ᐅ{len(self.hints)}"
        self.hints[variable] = hint
        return variable


@dataclass
class _Statement:
    """An assignment, or the return statement if there are no targets."""

    targets: list[str]
    expression: str
    section: str
    source: str = ""
    has_rest: bool = False
    """Whether the targets end in `*_`."""
    prelude: Sequence[str] = ()

    @property
    def reads(self) -> list[str]:
        return _PLACEHOLDER.findall("\n".join([*self.prelude, self.expression]))


class Body:
    """The statements of one function. A writer adds them in order, and then calls `lines`."""

    def __init__(self, variables: Variables, names: Names) -> None:
        self._variables = variables
        self._names = names
        self._statements: list[_Statement] = []
        self.section = ""
        """The part of the model that the next statements come from."""
        self.source = ""
        """The line of the model's source that the next statements come from."""

    def assign(self, expression: str, hint: str = "") -> str:
        """Assign the expression to a new variable, and return that variable's placeholder."""
        variable = self._variables.new(hint)
        self._statements.append(_Statement([variable], expression, self.section, self.source))
        return variable

    def measure(self, expression: str, hint: str) -> str:
        """Assign a size to a new variable. A tensor that is computed from it does not take over its name."""
        variable = self.assign(expression, hint)
        self._variables.sizes.add(variable)
        return variable

    def unpack(
        self, expression: str, hints: Sequence[str], prelude: Sequence[str] = (), is_all: bool = False
    ) -> list[str]:
        """Assign the first items of a tuple to new variables, one for each hint.

        Pass `is_all` if the tuple has no more items than that. `prelude` defines functions that the expression uses.
        """
        variables = [self._variables.new(hint) for hint in hints]
        has_rest = not is_all or len(hints) == 1
        self._statements.append(_Statement(variables, expression, self.section, self.source, has_rest, prelude))
        return variables

    def lines(self, parameters: dict[str, str], result: str, is_nested: bool = False) -> list[str]:
        """Render the statements, followed by `return result`.

        `parameters` maps the placeholders of the function's parameters to their names. A nested function reuses no
        name and has no section comments.
        """
        statements = [*self._statements, _Statement([], result, self.section)]
        statements = _merge_statements(_drop_dead_statements(statements))
        allocator = _NameAllocator(self._variables, self._names, statements, parameters, is_nested)
        lines: list[str] = []
        section = ""
        for position, statement in enumerate(statements):
            if statement.section != section and statement.targets and not is_nested:
                section = statement.section
                if lines:
                    lines.append("")
                if section:
                    lines.append(f"# {remark(section)}")
            lines += map(allocator.substitute, statement.prelude)
            expression = _normalize(allocator.substitute(statement.expression))
            targets = allocator.name_targets(position, statement, expression)
            lines.append(_render(statement, targets, expression))
        return lines


class _NameAllocator:
    """Names for the variables of one function. Like a register allocator, it reuses a name once its value is dead."""

    def __init__(
        self,
        variables: Variables,
        names: Names,
        statements: list[_Statement],
        parameters: dict[str, str],
        is_nested: bool,
    ) -> None:
        self._variables = variables
        self._names = names
        self._is_nested = is_nested
        self._last_read = {variable: at for at, statement in enumerate(statements) for variable in statement.reads}
        self._name_of = dict(parameters)
        self._live = {name for variable, name in parameters.items() if variable in self._last_read}
        # For each name that this function has asked for, the unique name that it got.
        self._reserved = {name: name for name in _GENERIC_NAMES if name in parameters.values()}

    def substitute(self, text: str) -> str:
        """Replace placeholders by their names. Those of an enclosing function stay, and it replaces them later."""
        return _PLACEHOLDER.sub(lambda match: self._name_of.get(match[0], match[0]), text)

    def name_targets(self, position: int, statement: _Statement, expression: str) -> list[str]:
        """Free the names that the statement reads for the last time, then name its targets. An unused one is `_`."""
        reads = set(statement.reads)
        dead = {variable for variable in reads if self._last_read[variable] == position and variable in self._name_of}
        self._live -= {self._name_of[variable] for variable in dead}
        tensors = reads - self._variables.sizes
        reusable = {self._name_of[variable] for variable in dead & tensors} & set(self._reserved.values())
        # A descriptive name carries over only if the result is still the same tensor in meaning.
        if len(tensors) != 1 or _LAYER_CALL.search(expression):
            reusable &= set(_GENERIC_NAMES)
        for target in statement.targets:
            if target in self._last_read:
                name = self._choose(self._variables.hints[target], reusable - self._live)
                self._name_of[target] = name
                self._live.add(name)
        return [self._name_of.get(target, "_") for target in statement.targets]

    def _choose(self, hint: str, reusable: set[str]) -> str:
        if self._is_nested:
            return self._names.fresh(hint or "value")
        if reusable and not hint:
            return min(reusable, key=lambda name: (name not in _GENERIC_NAMES, name))
        candidates = map(self._reserve, _candidate_names(hint))
        return next(name for name in candidates if name not in self._live)

    def _reserve(self, wanted: str) -> str:
        if wanted not in self._reserved:
            self._reserved[wanted] = self._names.fresh(wanted)
        return self._reserved[wanted]


def _candidate_names(hint: str) -> Iterator[str]:
    if hint:
        yield identifier(hint)
    else:
        yield from _GENERIC_NAMES
    for number in itertools.count(2):
        yield f"{identifier(hint or 'x')}{number}"


def _normalize(expression: str) -> str:
    """Remove the parentheses that the expression does not need."""
    tree = ast.parse(expression, mode="eval")
    text = ast.unparse(tree)
    if isinstance(tree.body, ast.Tuple) and len(tree.body.elts) > 1:
        return text[1:-1]
    return text


def _render(statement: _Statement, targets: list[str], expression: str) -> str:
    if statement.has_rest:
        targets = [*targets, "*_"]
    line = f"{', '.join(targets)} = {expression}" if targets else f"return {expression}"
    if statement.source:
        line += f"  # {remark(statement.source)}"
    return line


def _drop_dead_statements(statements: list[_Statement]) -> list[_Statement]:
    needed: set[str] = set()
    kept = []
    for statement in reversed(statements):
        if not statement.targets or needed.intersection(statement.targets):
            needed.update(statement.reads)
            kept.append(statement)
    return kept[::-1]


def _merge_statements(statements: list[_Statement]) -> list[_Statement]:
    """Inline each result that only the next statement reads, as long as the line stays short."""
    read_counts = Counter(variable for statement in statements for variable in statement.reads)
    merged: list[_Statement] = []
    for statement in statements:
        while merged and _can_merge(merged[-1], statement, read_counts):
            previous = merged.pop()
            head, tail = re.split(rf"{previous.targets[0]}(?!\d)", statement.expression)
            statement.expression = f"{head}({previous.expression}){tail}"
            statement.source = previous.source or statement.source
        merged.append(statement)
    return merged


def _can_merge(previous: _Statement, statement: _Statement, read_counts: Counter[str]) -> bool:
    if statement.prelude or len(previous.targets) != 1 or previous.has_rest:
        return False
    target = previous.targets[0]
    if read_counts[target] != 1 or target not in statement.reads:
        return False
    if statement.targets and statement.section != previous.section:
        return False
    return len(previous.expression) + len(statement.expression) <= _LONGEST_MERGED
