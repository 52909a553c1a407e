"""Users' class and file names as literal text in messages, figures and spreadsheets."""

import re
from typing import Any

MAX_LISTED_NAMES = 6  # in one message
# Control characters, line separators, bidirectional overrides, surrogates and XML's noncharacters.
UNSAFE_CHARACTER = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def escape_control_characters(text: str) -> str:
    """Replace each `UNSAFE_CHARACTER` by its Python escape sequence."""
    text = re.sub(r"[\udc80-\udcff]", lambda match: f"\\x{ord(match[0]) & 0xFF:x}", text)
    return UNSAFE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def format_names(names: Any) -> str:
    """Join the first `MAX_LISTED_NAMES` of `names`, and count the others."""
    omitted_count = len(names) - MAX_LISTED_NAMES
    listed = ", ".join(map(str, names[:MAX_LISTED_NAMES]))
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed
