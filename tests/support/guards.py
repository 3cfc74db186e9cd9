"""Answers a reader's guards with the interpreter."""

from fissile.ir.fragment import ancestors, fragment
from fissile.ir.interpret import interpret


def compute(value, feeds):
    return interpret(fragment(ancestors([value]), {"answer": value}), feeds)["answer"]
