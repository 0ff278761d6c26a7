"""The statements of one function: dead ones dropped, short ones merged, and few variables."""

import ast
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from convcheck.codegen.spelling import Names, identifier, remark

# A letter that no cleaned name and no literal holds.
_VARIABLE = re.compile(r"ᐅ\d+")
# A call of a layer, other than a normalization, gives a tensor another meaning.
_LAYER = re.compile(r"self\.(?![\w.]*(norm|bn))[\w.]+\(")
_LONGEST_MERGED = 72
_PLAIN_NAMES = ("x", "y", "z", "h", "t", "u", "v", "w")


class Variables:
    """Stand-ins for the variables of a module, which get their names once it is known how long each lives."""

    def __init__(self) -> None:
        self.hints: dict[str, str] = {}
        self.sizes: set[str] = set()

    def new(self, hint: str = "") -> str:
        variable = f"ᐅ{len(self.hints)}"
        self.hints[variable] = hint
        return variable


@dataclass
class _Statement:
    targets: list[str]
    expression: str
    has_rest: bool
    section: str
    source: str
    prelude: Sequence[str]

    @property
    def reads(self) -> list[str]:
        return _VARIABLE.findall("\n".join([*self.prelude, self.expression]))


class Body:
    def __init__(self, variables: Variables, names: Names) -> None:
        self._variables, self._names = variables, names
        self._statements: list[_Statement] = []
        self.section = self.source = ""
        """The part of the model, and the line of its source, that the next statements come from."""

    def assign(self, expression: str, hint: str = "") -> str:
        variable = self._variables.new(hint)
        self._statements.append(_Statement([variable], expression, False, self.section, self.source, ()))
        return variable

    def measure(self, expression: str, hint: str) -> str:
        """A variable for a size, whose name never goes to a tensor."""
        self._variables.sizes.add(variable := self.assign(expression, hint))
        return variable

    def unpack(
        self, expression: str, hints: Sequence[str], prelude: Sequence[str] = (), is_all: bool = False
    ) -> list[str]:
        """The first items of a tuple, or all of them. `prelude` defines functions that the expression uses."""
        variables = [self._variables.new(hint) for hint in hints]
        self._statements.append(
            _Statement(variables, expression, not is_all or len(hints) == 1, self.section, self.source, prelude)
        )
        return variables

    def lines(self, parameters: dict[str, str], result: str, is_nested: bool = False) -> list[str]:
        """`parameters` holds the names of the variables that come in. A nested function reuses no name."""
        statements = _merged(_needed([*self._statements, _Statement([], result, False, self.section, "", ())]))
        last_read = {variable: at for at, statement in enumerate(statements) for variable in statement.reads}
        named, live = dict(parameters), {name for variable, name in parameters.items() if variable in last_read}
        own = {name: name for name in _PLAIN_NAMES if name in parameters.values()}

        def spelled(text: str) -> str:
            return _VARIABLE.sub(lambda found: named.get(found[0], found[0]), text)

        def choose(hint: str, freed: list[str], is_chain: bool) -> str:
            if is_nested:
                return self._names.fresh(hint or "value")
            # A name that says something goes on only along a chain.
            reusable = [name for name in freed if name in own.values() and (name in _PLAIN_NAMES or is_chain)]
            if not hint and (reusable := [name for name in reusable if name not in live]):
                return min(reusable, key=lambda name: (name not in _PLAIN_NAMES, name))
            for wanted in _candidates(hint):
                if wanted not in own:
                    own[wanted] = self._names.fresh(wanted)
                if own[wanted] not in live:
                    return own[wanted]
            raise AssertionError

        lines: list[str] = []
        section = ""
        for at, statement in enumerate(statements):
            if statement.section != section and statement.targets and not is_nested:
                section = statement.section
                lines += [""] * bool(lines) + [f"# {remark(section)}"] * bool(section)
            expression = ast.unparse(tree := ast.parse(spelled(statement.expression), mode="eval"))
            lines += map(spelled, statement.prelude)
            freed = [named[v] for v in dict.fromkeys(statement.reads) if last_read[v] == at and v in named]
            live -= set(freed)
            for target in [target for target in statement.targets if target in last_read]:
                tensors = set(statement.reads) - self._variables.sizes
                offered = [named[v] for v in sorted(tensors) if named.get(v) in freed]
                is_chain = len(tensors) == 1 and not _LAYER.search(expression)
                named[target] = choose(self._variables.hints[target], offered, is_chain)
                live.add(named[target])
            targets = [named.get(target, "_") for target in statement.targets] + ["*_"] * statement.has_rest
            expression = (
                expression[1:-1] if isinstance(tree.body, ast.Tuple) and len(tree.body.elts) > 1 else expression
            )
            line = f"{', '.join(targets)} = {expression}" if targets else f"return {expression}"
            lines.append(f"{line}  # {remark(statement.source)}" if statement.source else line)
        return lines


def _candidates(hint: str) -> Iterator[str]:
    yield from [identifier(hint)] if hint else _PLAIN_NAMES
    yield from (f"{identifier(hint or 'x')}{number}" for number in itertools.count(2))


def _needed(statements: list[_Statement]) -> list[_Statement]:
    wanted: set[str] = set()
    kept = []
    for statement in reversed(statements):
        if not statement.targets or wanted.intersection(statement.targets):
            wanted.update(statement.reads)
            kept.append(statement)
    return kept[::-1]


def _merged(statements: list[_Statement]) -> list[_Statement]:
    """A result that only the next statement reads goes into that one, while the line stays short."""
    readers = Counter(variable for statement in statements for variable in statement.reads)
    merged: list[_Statement] = []
    for statement in statements:
        while merged and not statement.prelude:
            before = merged[-1]
            target = before.targets[0]
            is_short = len(before.expression) + len(statement.expression) <= _LONGEST_MERGED
            is_alike = before.section == statement.section or not statement.targets
            is_single = len(before.targets) == 1 and not before.has_rest
            if not is_single or readers[target] != 1 or target not in statement.reads or not (is_short and is_alike):
                break
            head, tail = re.split(rf"{target}(?!\d)", statement.expression)
            statement.expression = f"{head}({before.expression}){tail}"
            statement.source = merged.pop().source or statement.source
        merged.append(statement)
    return merged
