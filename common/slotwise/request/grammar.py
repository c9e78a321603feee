"""The syntax of a request, and errors that point at a place in one."""

import functools
import re

from lark import Lark, Token, Tree, UnexpectedInput, UnexpectedToken

from slotwise.common.errors import InputError, printable, quoted

MAX_REQUEST_LENGTH = 32_768
MAX_NESTING = 64
_SHOWN_EITHER_SIDE = 50

Node = Tree[Token]

_GRAMMAR = r"""
request: simple | compound ("||" compound)*
compound: term ("+" term)* section*
term: [COUNT] "{" request "}" [DELAY]
simple: [either] section*

?section: select | list_section | affinity
select: _SELECT [either] "]"
list_section: SECTION [settings ("||" settings)*] "]"
affinity: AFFINITY
settings: setting ((":" | ",") setting)*
setting: KEY ["=" VALUE]

?either: both ("||" both)*
?both: condition ("&&" condition)*
?condition: sum | sum ORDERING sum -> comparison | sum EQUALITY (sum | word) -> comparison
?sum: product | sum (PLUS | MINUS) product -> arithmetic
?product: unary | product TIMES unary -> arithmetic
?unary: atom | "!" unary -> negation | MINUS unary -> minus
?atom: NUMBER -> number | STRING -> string | NAME -> name
     | _DEFINED NAME ")" -> defined | "(" either ")" -> group
word: WORD

COUNT.3: /[0-9]+\s*\*\s*(?=\{)/
DELAY: /@\s*[0-9]*/
_SELECT.4: /select\s*\[/i
AFFINITY.4: /affinity\s*\[[^\[\]]*\]/i
SECTION.3: /[A-Za-z_]+\s*\[/
KEY: /(!\s*)?-?[A-Za-z0-9_][A-Za-z0-9_.-]*/
VALUE: /\([^()\[\]]*\)|[^\s:,|&\[\]{}=]+( +[KMGT]B?\b(\/\w+)?)?/i

_DEFINED.3: /defined\s*\(/
ORDERING: /[<>]=?/
EQUALITY: /==?|!=/
PLUS: "+"
MINUS: "-"
TIMES: /[*\/]/
NUMBER: /([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+|[KMGTPE]i?B?)?(?![A-Za-z0-9_.])/i
STRING: /'[^']*'|"[^"]*"/
NAME: /[A-Za-z_][A-Za-z0-9_.]*/
// What follows == may be an unquoted value such as host06-x12, unless it is a number or a sum.
WORD.2: /(?![0-9]+(\.[0-9]*)?(?![\w.-]))[A-Za-z0-9_][A-Za-z0-9_.-]*(?![\w.-]|\s*[-+*\/(])/

// Scripts often join sections with && or a comma.
JOINER.5: /(&&|,)(?=\s*[A-Za-z]+\s*\[)/
%ignore JOINER
%ignore /\s+/
"""


class RequestError(InputError):
    """Its message ends with the request and a caret under the place at fault."""

    def __init__(self, cause: str, text: str, position: int) -> None:
        first = max(0, position - _SHOWN_EITHER_SIDE)
        last = position + _SHOWN_EITHER_SIDE
        before = ("..." if first else "") + text[first:position]
        shown = before + text[position:last] + ("..." if last < len(text) else "")
        shown = printable(re.sub(r"\s", " ", shown))
        super().__init__(f"{cause}\n  {shown}\n  {' ' * len(before)}^")
        self.cause = cause
        self.position = position


@functools.cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, start="request", parser="lalr", propagate_positions=True)


def check_length(text: str) -> None:
    if len(text) > MAX_REQUEST_LENGTH:
        raise InputError(f"a request may have at most {MAX_REQUEST_LENGTH:,} characters")


def parse_tree(text: str) -> Node:
    check_length(text)
    try:
        return _parser().parse(text)
    except UnexpectedInput as error:
        if isinstance(error, UnexpectedToken) and error.token.type == "$END":
            raise _ends_early(text) from None
        position = error.pos_in_stream or 0
        found = re.compile(r"[\w.]+|[&|=<>]+|.", re.DOTALL).match(text, position)
        cause = f"unexpected {quoted(found[0] if found else '')} in the request"
        raise RequestError(cause, text, position) from None


def _ends_early(text: str) -> RequestError:
    unclosed = []
    for match in re.finditer(r"""'[^']*'|"[^"]*"|[\[\](){}]""", text):
        if match[0] in "[({":
            unclosed.append(match.start())
        elif match[0] in "])}" and unclosed:
            unclosed.pop()
    if unclosed:
        return RequestError(f"this '{text[unclosed[-1]]}' is never closed", text, unclosed[-1])
    return RequestError("the request ends too early", text, len(text.rstrip()))


class Source:
    """The text being parsed, and the notes gathered on the way."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.notes: list[str] = []

    def of(self, node: Node) -> str:
        if node.meta.empty:
            return ""
        return printable(re.sub(r"\s", " ", self.text[node.meta.start_pos : node.meta.end_pos]))

    def error(self, cause: str, place: Node | Token) -> RequestError:
        position = place.start_pos if isinstance(place, Token) else place.meta.start_pos
        return RequestError(cause, self.text, position or 0)

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def check_depth(self, depth: int, node: Node) -> None:
        if depth > MAX_NESTING and not node.meta.empty:
            raise self.error(f"the request nests deeper than the limit of {MAX_NESTING}", node)


def subtrees(node: Node) -> list[Node]:
    return [child for child in node.children if isinstance(child, Tree)]


def tokens(node: Node) -> list[Token]:
    return [child for child in node.children if isinstance(child, Token)]
