"""Reads declarations out of csrc/ with regular expressions. A lookup that finds nothing fails."""

import re

from tests.processes import REPOSITORY

CSRC = REPOSITORY / "csrc"


def cpp(path):
    """A file's code, without comments and with each macro on one line."""
    text = (CSRC / path).read_text().replace("\\\n", "")
    return re.sub(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', lambda match: match[1] or "", text, flags=re.S)


def find_all(pattern, text):
    found = re.findall(pattern, text, flags=re.S)
    assert found, f"nothing matches {pattern}"
    return found


def find_one(pattern, text):
    found = find_all(pattern, text)
    assert len(found) == 1, f"{len(found)} places match {pattern}"
    return found[0]


def cpp_enum(path, name):
    """Each member, spelled as in Python, with its value."""
    members, value = [], -1
    body = find_one(rf"\benum (?:class )?{name}\b[^{{;]*\{{(.*?)\}}", cpp(path))
    for member, given in find_all(r"(\w+)\s*(?:=([^,]+))?", body):
        value = int(given, 0) if given else value + 1
        members.append(("_".join(find_all(r"[A-Z][^A-Z]*", member)).upper(), value))
    return members


def cpp_constant(path, name):
    expression = find_one(rf"\bconstexpr \w+ {name} = (.*?);", cpp(path))
    number, shift = find_one(r"^(\d+)(?: << (\d+))?$", expression)
    return int(number) << int(shift or 0)


def cpp_list(path, macro):
    return find_all(r"_\((\w+)\)", find_one(rf"#define {macro}\(_\)([^\n]*)", cpp(path)))
