"""The package's description for an index such as PyPI, where a link to a file of the checkout would lead nowhere."""

import re

_LINK_TO_A_FILE = re.compile(r"\[([^\]]+)\]\((?!\w+:|#)([^)#]+)(?:#[^)]*)?\)")


def for_an_index(readme: str) -> str:
    """Turns each such link into its text and the file's path. The source distribution holds those files."""
    text = _LINK_TO_A_FILE.sub(r"\1 (`\2`)", readme)
    return f"{text}\nThe files that this page names are in the source distribution.\n"
