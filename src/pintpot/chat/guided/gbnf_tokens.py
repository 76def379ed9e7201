"""GBNF's tokens: <[7]>, <[7,10-12]>, <think>, and any of those after "!", which means all others.

llguidance's Lark has them, and its converter from GBNF does not. So each is a rule of its own while
the grammar is converted, and that rule is then replaced.
"""

import re

from llguidance.gbnf_to_lark import is_lark_syntax

from pintpot.chat.grammar.validator import MAX_GRAMMAR_CHARACTERS, GrammarError
from pintpot.chat.tokenizer.tokenizer import Tokenizer

_RULE = "pintpottoken"
_PART = re.compile(
    r"""  "(?:[^"\\]|\\.)*+"? | \[(?:[^\]\\]|\\.)*+\]? | \#.*
        | (?P<others>!)? < (?: \[ (?P<ids>[0-9,\ -]++) \] | [^<>\s]++ ) >""",
    re.VERBOSE,
)
_IDS = re.compile(r" *([0-9]{1,9})(?: *- *([0-9]{1,9}))? *")


def extract_tokens(grammar: str, tokenizer: Tokenizer) -> tuple[str, list[str]]:
    """The grammar with a rule for each token, and what those rules are to be, in Lark."""
    if len(grammar) > MAX_GRAMMAR_CHARACTERS or is_lark_syntax(grammar):
        return grammar, []
    numbers: dict[str, int] = {}

    def as_rule(part: re.Match[str]) -> str:
        if part[0][0] not in "<!":
            return part[0]
        ids = part["ids"] or str(_one_token(part[0].removeprefix("!"), tokenizer))
        ranges = ",".join(_range(each, tokenizer.vocab_size) for each in ids.split(","))
        token = f"<[{'^' * bool(part['others'])}{ranges}]>"
        return f" {_RULE}{numbers.setdefault(token, len(numbers))}"

    plain = _PART.sub(as_rule, grammar)
    # Recursion keeps the converter from making terminals of them, which can hold no token.
    plain += "".join(f'\n{_RULE}{n} ::= "x" | "x" {_RULE}{n}' for n in numbers.values())
    return plain, list(numbers)


def restore_tokens(lark: str, tokens: list[str]) -> str:
    if not tokens:
        return lark
    rule = rf'(?m)^({_RULE}(\d+)): "x"\s*\| "x" \1$'
    return re.sub(rule, lambda found: f"{found[1]}: {tokens[int(found[2])]}", lark)


def _one_token(text: str, tokenizer: Tokenizer) -> int:
    if len(tokens := tokenizer.encode(text)) != 1:
        raise GrammarError(f"{text:.40} is not one token of this model")
    return tokens[0]


def _range(text: str, vocab_size: int) -> str:
    found = _IDS.fullmatch(text)
    if not found or not int(found[1]) <= int(found[2] or found[1]) < vocab_size:
        raise GrammarError(f"{text!r:.40} is not a token id or range from 0 to {vocab_size - 1}")
    return f"{found[1]}-{found[2] or found[1]}"
