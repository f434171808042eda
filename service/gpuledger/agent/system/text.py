"""Cleans text that comes from a driver, a scheduler or a program, before it is reported."""


def printable(text: str, stand_in: str = " ") -> str:
    return "".join(char if char.isprintable() else stand_in for char in text)
