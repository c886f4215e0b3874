"""Follows a script's statements. Where a condition cannot be decided it follows both ways, and keeps what differs."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count

from tree_sitter import Node

from memtwin.inputs.shell.conditions import Truth, any_holds, holds, matches, negated
from memtwin.inputs.shell.unknowns import MARK, Unknown, items
from memtwin.inputs.shell.words import Text, Words

_EXPRESSIONS = ("binary_expression", "unary_expression", "parenthesized_expression")
# Their text is read without the parser's help.
_READ_AS_TEXT = ("arithmetic_expansion", "expansion", "test_command", "heredoc_body", "command_substitution")
_MOST_ROUNDS = 2000


class Leave(Exception):
    """`break`, `continue`, `return` or `exit`, by name."""


class Statements:
    """All of the shell's language but the simple command, which is the subclass's."""

    def __init__(self, source: Text, environ: Mapping[str, str]) -> None:
        self.words = Words(source, environ, self._output_of)
        self.exported: set[str] = set()
        self.exports_all = False
        self.functions: dict[str, tuple[Text, Node]] = {}
        self.locals: list[set[str]] = [set()]
        self.printed: list[str] = []
        self.stdin: str | None = None
        self.files: dict[str, str] = {}
        """What the script would have written, by the file's name."""
        self.unparsed: dict[str, str] = {}
        """The text that is not shell syntax, by its place."""
        self.conditions = 0
        """How many enclose the present statement, decided or not."""
        self.exits = self._undecided = 0
        self._redirected: dict[int, list[Node]] = {}

    def command(self, node: Node, words: list[str], env: dict[str, str]) -> Truth:
        raise NotImplementedError

    def follow(self, source: Text, node: Node | None = None) -> Truth:
        outer, self.words.source = self.words.source, source
        if node is None:
            self.words.spend(10 * len(source.text))
            self.words.assigned.update(re.findall(r"(?<![\w$-])(\w++)\+?=", source.text))
            self.words.has_arrays |= "=(" in source.text
            for error in _errors(source.root):
                self.unparsed[source.place(error.start_byte)] = source.of(error).strip() or error.type
        try:
            return self.run(node or source.root)
        finally:
            self.words.source = outer

    def run(self, node: Node) -> Truth:
        """Whether the statement succeeds."""
        self.words.spend()
        handler: Callable[[Node], Truth] | None = getattr(self, f"_{node.type}", None)
        return handler(node) if handler else self._block(node.named_children)

    @contextmanager
    def subshell(self) -> Iterator[None]:
        before = self.words.variables, self.exported
        self.words.variables, self.exported = dict(before[0]), set(before[1])
        self.words.spend(len(before[0]))
        try:
            with suppress(Leave):
                yield
        finally:
            self.words.variables, self.exported = before

    def assign(self, name: str, value: str | list[str] | dict[str, str]) -> None:
        self.words.variables[name] = self.words.unknowns.named(value, name) if isinstance(value, str) else value
        if self.exports_all or name in self.words.environ:
            self.exported.add(name)

    def _block(self, nodes: Sequence[Node]) -> Truth:
        truths = [self.run(node) for node in nodes if node.is_named and node.type != "comment"]
        return truths[-1] if truths else True

    def _choose(self, truth: Truth, test: Node, then: Callable[[], Truth], otherwise: Callable[[], Truth]) -> Truth:
        self.conditions += 1
        try:
            if truth is not None:
                return then() if truth else otherwise()
            self._undecided += 1
            before, printed, results = self.words.variables, len(self.printed), []
            for way in (then, otherwise):
                self.words.variables = dict(before)
                self.words.spend(len(before))
                if self._goes_on_after(way):
                    results.append(self.words.variables)
        finally:
            self.conditions -= 1
        one, other = (results or [before])[0], (results or [before])[-1]
        self.words.variables = other
        text = " ".join(self.words.source.of(test).split())[:60]
        why = f"depends on `{text}`, which is known only by running the script"
        if cause := next(iter(self._causes(test, before)), None):
            why = f"depends on `{text}`, where {cause.name} {cause.why}"
        for name in [name for name in one | other if one.get(name) != other.get(name)]:
            tag = Unknown("branch", f"${name}", self.words.source.place(test.start_byte), why)
            other[name] = self.words.unknowns.either(one.get(name), other.get(name), tag)
            self.words.spend(sum(map(len, items(other[name]))))
        if len(self.printed) > printed:
            self.printed.append(self.words.output(test))
        return None

    def _goes_on_after(self, way: Callable[[], Truth]) -> bool:
        """What a way has set counts for nothing if it ends in `exit`."""
        exits = self.exits
        with suppress(Leave):
            way()
        exits, self.exits = self.exits - exits, exits
        return not exits

    def _causes(self, test: Node, variables: Mapping[str, object]) -> list[Unknown]:
        values = (variables.get(name) for name in re.findall(r"\$\{?(\w+)", self.words.source.of(test)))
        found = self.words.unknowns.found("".join(value for value in values if isinstance(value, str)))
        return [unknown for unknown in found if unknown.kind != "branch"]

    def _if_statement(self, node: Node) -> Truth:
        clauses = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        first = [child for child in node.children if child not in clauses]
        return self._clauses([first, *(clause.children for clause in clauses)])

    def _clauses(self, clauses: list[list[Node]]) -> Truth:
        types = [child.type for child in clauses[0]] if clauses else []
        if "then" not in types:
            return self._block(clauses[0] if clauses else [])
        test, body = clauses[0][1 : types.index("then")], clauses[0][types.index("then") :]
        then, otherwise = partial(self._block, body), partial(self._clauses, clauses[1:])
        return self._choose(self._block(test), (test or body)[0], then, otherwise)

    def _case_statement(self, node: Node) -> Truth:
        subject = node.named_children[0]
        text = self.words.text(subject)

        def first_of(cases: list[Node]) -> Truth:
            for number, case in enumerate(cases):
                patterns = case.children_by_field_name("value")
                truth = any_holds([matches(text, self.words.text(each), self.words.unknowns) for each in patterns])
                if truth is not False:
                    body = partial(self._block, [child for child in case.named_children if child not in patterns])
                    return self._choose(truth, subject, body, partial(first_of, cases[number + 1 :]))
            return True

        return first_of([child for child in node.children if child.type == "case_item"])

    def _list(self, node: Node) -> Truth:
        left, right = node.children[0], node.children[-1]
        is_and = any(child.type == "&&" for child in node.children)
        # A command such as `cd` or `mkdir` is taken to succeed, unless it is there to be asked.
        truth = self.run(left)
        if truth is None and re.match(r"(mkdir|cd|pushd|source|conda|module|pip|git)\b", self.words.source.of(left)):
            truth = True
        return self._choose(truth if is_and else negated(truth), left, partial(self.run, right), lambda: not is_and)

    def _negated_command(self, node: Node) -> Truth:
        return negated(self._block(node.named_children))

    def _test_command(self, node: Node) -> Truth:
        if node.children[0].type == "((":
            return self._compound_statement(node)
        texts: list[str] = []
        end = None
        for operand in _operands(node.children[1:-1]):
            text = self.words.text(operand)
            if operand.start_byte == end and operand.is_named:
                texts[-1] += text
            else:
                texts.append(text)
            end = operand.end_byte if operand.is_named else None
        return holds(texts, self.words.unknowns)

    def _compound_statement(self, node: Node) -> Truth:
        if node.children[0].type != "((":
            return self._block(node.named_children)
        return _is_true(self.words.number(node, node.start_byte + 2, node.end_byte - 2))

    def _subshell(self, node: Node) -> Truth:
        with self.subshell():
            return self._block(node.named_children)
        return None

    def _rounds(self, node: Node, goes_on: Callable[[], Truth], after: Callable[[], object] = bool) -> Truth:
        """A loop ends early where it cannot be decided, or where a round changes nothing."""
        body = partial(self._block, node.children_by_field_name("body"))
        for number in count():
            before, undecided = dict(self.words.variables), self._undecided
            self.words.spend(len(before))
            if (truth := goes_on() if number < _MOST_ROUNDS else None) is False:
                break
            try:
                self._choose(truth, node, body, bool)
            except Leave as leave:
                if leave.args[0] == "break":
                    break
                if leave.args[0] != "continue":
                    raise
            after()
            # With `while true`, only a `break` that cannot be decided would end it.
            is_endless = self._undecided > undecided and self.words.source.of(node.named_children[0]) in ("true", ":")
            if truth is None or is_endless or (node.type != "for_statement" and before == self.words.variables):
                break
        return True

    def _while_statement(self, node: Node) -> Truth:
        test = partial(self._block, node.children_by_field_name("condition"))
        return self._rounds(node, (lambda: negated(test())) if node.children[0].type == "until" else test)

    def _for_statement(self, node: Node) -> Truth:
        name, listed = self.words.source.of(node.named_children[0]), node.children_by_field_name("value")
        values = iter(self.words.fields(listed) if listed else items(self.words.get("@")))

        def next_value() -> Truth:
            if (value := next(values, None)) is None:
                return False
            self.assign(name, value)
            return None if MARK.fullmatch(value) else True

        return self._rounds(node, next_value)

    def _c_style_for_statement(self, node: Node) -> Truth:
        ends = [child for child in node.children if child.type in ("((", ";", "))")][:4]
        if len(ends) < 4:
            return None
        first, test, step = (
            partial(self.words.number, node, ends[index].end_byte, ends[index + 1].start_byte) for index in range(3)
        )
        first()
        return self._rounds(node, lambda: _is_true(test()), step)

    def _function_definition(self, node: Node) -> Truth:
        if body := node.child_by_field_name("body"):
            self.functions[self.words.source.of(node.named_children[0])] = self.words.source, body
        return True

    def _variable_assignment(self, node: Node) -> Truth:
        words, target, right = self.words, node.children[0], node.child_by_field_name("value")
        name = words.source.of(target.children[0] if target.type == "subscript" else target)
        if name.startswith("-"):
            return self.command(node, words.fields([node]), {})
        appends = any(child.type == "+=" for child in node.children)
        old = words.get(name) if appends or target.type == "subscript" else words.variables.get(name)
        if right and right.type == "array":
            new = words.fields(child for child in right.named_children if child.type != "comment")
            if isinstance(old, dict):
                pairs = (item[1:].split("]=", 1) for item in new if "]=" in item)
                self.assign(name, (old if appends else {}) | dict(pairs))
            else:
                self.assign(name, [*items(old), *new] if appends else new)
            words.spend(len(items(words.variables[name])))
        elif target.type == "subscript":
            index, text = words.index(target), words.text(right)
            if isinstance(old, dict):
                self.assign(name, old | {index: text})
            else:
                at = int(index) if index.isdecimal() else len(items(old))
                self.assign(name, [*items(old)[:at], text, *items(old)[at + 1 :]])
        elif appends and isinstance(old, list):
            self.assign(name, ["".join(old[:1]) + words.text(right), *old[1:]])
        else:
            self.assign(name, "".join(items(old) if appends else []) + words.text(right))
            words.spend(len(words.variables[name]))
        return True

    def _declaration_command(self, node: Node) -> Truth:
        keyword, options = node.children[0].type, ""
        for child in node.named_children:
            is_assignment = child.type == "variable_assignment"
            for word in [self.words.source.of(child.children[0])] if is_assignment else self.words.fields([child]):
                name, has_value, value = word.partition("=")
                if name.startswith("-"):
                    options += name
                    continue
                if "A" in options:
                    self.assign(name, {})
                if is_assignment:
                    self._variable_assignment(child)
                elif has_value or keyword == "local":
                    self.assign(name, value)
                if keyword == "export" or "x" in options:
                    self.exported.add(name)
                elif keyword == "local":
                    self.locals[-1].add(name)
        return True

    def _unset_command(self, node: Node) -> Truth:
        for name in self.words.fields(node.named_children):
            self.assign(name, "")
        return True

    def _pipeline(self, node: Node) -> Truth:
        outer, stdin = self.printed, self.stdin
        try:
            for part in node.named_children:
                self.printed, truth = [], None
                with self.subshell():
                    truth = self.run(part)
                self.stdin = "".join(self.printed)
        finally:
            self.printed, self.stdin = [*outer, *self.printed], stdin
        return truth

    def _redirected_statement(self, node: Node) -> Truth:
        body = node.child_by_field_name("body")
        if body is None:
            return True
        last = body
        while last.type in ("list", "pipeline"):
            last = last.children[-1]
        redirects = [child for child in node.named_children if child != body]
        if last.type != "command":
            return self.run(body)
        # The parser gives a list's redirections to the whole list.
        self._redirected[last.id] = redirects
        return self.run(body)

    def _command(self, node: Node) -> Truth:
        words, env, redirects = self.words, {}, list(self._redirected.pop(node.id, []))
        arguments: list[Node] = []
        for child in node.named_children:
            if child.type.endswith("redirect"):
                redirects.append(child)
            elif child.type == "variable_assignment" and not words.source.of(child).startswith("-") and not arguments:
                env[words.source.of(child.children[0])] = words.text(child.child_by_field_name("value"))
            elif child.type != "comment":
                arguments.append(child)
        outer, stdin, target, appends, piped = self.printed, self.stdin, None, False, []
        for redirect in redirects:
            if redirect.type == "file_redirect":
                # It also takes the words after a file's name for more files.
                files = redirect.children_by_field_name("destination")
                arguments += files[1:]
                if files and (sign := re.match("[1&]?(>>?)(?!&)", words.source.of(redirect))):
                    target, appends = words.text(files[0]), sign[1] == ">>"
            elif redirect.type == "herestring_redirect":
                self.stdin = words.text(redirect.children[-1]) + "\n"
            elif redirect.type == "heredoc_redirect":
                parts = {child.type: child for child in redirect.children}
                body, is_literal = (
                    parts.get("heredoc_body"),
                    re.search(r"['\"\\]", words.source.of(redirect.children[1])),
                )
                self.stdin = words.source.of(body) if body and is_literal else words.text(body, "heredoc")
                redirects += redirect.children_by_field_name("redirect")
                piped += [parts["pipeline"]] if "pipeline" in parts else []
        self.printed = []
        try:
            truth = self.command(node, words.fields(arguments), env)
            for rest in piped:
                self.stdin, self.printed = "".join(self.printed), []
                self.run(rest)
        finally:
            printed, self.printed, self.stdin = "".join(self.printed), outer, stdin
        words.spend(len(printed))
        if target is not None:
            self.files[target] = (self.files.get(target, "") if appends else "") + printed
        elif printed:
            outer.append(printed)
        return truth

    def _output_of(self, node: Node) -> str:
        outer, self.printed = self.printed, []
        with self.subshell():
            self._block(node.named_children)
        printed, self.printed = "".join(self.printed).rstrip("\n"), outer
        is_from_a_program = any(unknown.name.startswith("`") for unknown in self.words.unknowns.found(printed))
        # `$(< FILE)` has no command.
        return self.words.output(node) if is_from_a_program or node.child_by_field_name("redirect") else printed


def _is_true(number: str) -> Truth:
    return None if MARK.search(number) else number != "0"


def _operands(nodes: Sequence[Node]) -> Iterator[Node]:
    """The parser's tree of a test does not follow the shell's precedence, so it is flattened."""
    for node in nodes:
        yield from _operands(node.children) if node.type in _EXPRESSIONS else [node]


def _errors(node: Node) -> Iterator[Node]:
    if node.is_error or node.is_missing:
        yield node
    elif node.has_error and node.type not in _READ_AS_TEXT:
        for child in node.children:
            yield from _errors(child)
